//! Recognising types by how they are written, which is all that a macro sees.

use syn::{GenericArgument, PathArguments, ReturnType, Type, parse_quote};

/// Looks through what other macros wrap a type in.
fn bare(ty: &Type) -> &Type {
    match ty {
        Type::Group(group) => bare(&group.elem),
        Type::Paren(paren) => bare(&paren.elem),
        _ => ty,
    }
}

/// The type arguments of `ty`, if its path ends in `name`.
pub fn arguments_of<'a>(ty: &'a Type, name: &str) -> Option<Vec<&'a Type>> {
    let Type::Path(path) = bare(ty) else { return None };
    let last = path.path.segments.last().filter(|segment| segment.ident == name)?;
    let PathArguments::AngleBracketed(list) = &last.arguments else { return Some(Vec::new()) };
    let types = list.args.iter().filter_map(|argument| match argument {
        GenericArgument::Type(ty) => Some(ty),
        _ => None,
    });
    Some(types.collect())
}

pub fn is_named(ty: &Type, name: &str) -> bool {
    arguments_of(ty, name).is_some()
}

pub fn is_unit(ty: &Type) -> bool {
    matches!(bare(ty), Type::Tuple(tuple) if tuple.elems.is_empty())
}

/// Whether `ty` is `[u8; N]`.
pub fn is_byte_array(ty: &Type) -> bool {
    matches!(bare(ty), Type::Array(array) if is_named(&array.elem, "u8"))
}

pub fn is_impl(ty: &Type) -> bool {
    matches!(bare(ty), Type::ImplTrait(_))
}

/// What `ty` refers to, and whether mutably.
pub fn referent(ty: &Type) -> Option<(&Type, bool)> {
    let Type::Reference(reference) = bare(ty) else { return None };
    Some((&reference.elem, reference.mutability.is_some()))
}

fn is_coverb_error(ty: &Type) -> bool {
    let Type::Path(path) = bare(ty) else { return false };
    path.path.segments.iter().map(|segment| &segment.ident).eq(["coverb", "Error"])
}

pub struct Output {
    /// The return type is wrapped in `coverb::Result`.
    pub fallible: bool,
    pub value: Type,
    /// The application's own error type.
    pub error: Option<Type>,
}

/// Takes `coverb::Result<Result<T, E>>` apart. Either layer may be missing.
pub fn output(returned: &ReturnType) -> Output {
    let unit = parse_quote!(());
    let whole: &Type = if let ReturnType::Type(_, ty) = returned { ty } else { &unit };
    let (fallible, inner) = match arguments_of(whole, "Result").as_deref() {
        Some(&[inner]) => (true, inner),
        Some(&[inner, error]) if is_coverb_error(error) => (true, inner),
        _ => (false, whole),
    };
    match arguments_of(inner, "Result").as_deref() {
        Some(&[value, error]) => {
            Output { fallible, value: value.clone(), error: Some(error.clone()) }
        }
        _ => Output { fallible, value: inner.clone(), error: None },
    }
}
