//! A service once it has been checked.

use crate::types::{is_bytes, is_named, is_unit};
use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Attribute, Ident, Type, Visibility};

pub struct Service {
    pub visibility: Visibility,
    pub ident: Ident,
    pub name: String,
    pub codec: Codec,
    pub methods: Vec<Method>,
}

#[derive(Clone, Copy)]
pub enum Codec {
    Postcard,
    Prost,
}

pub struct Method {
    pub docs: Vec<Attribute>,
    pub ident: Ident,
    /// `Service.method`.
    pub name: String,
    pub id: u32,
    pub idempotent: bool,
    pub is_async: bool,
    pub arguments: Vec<Argument>,
    pub output: Output,
}

pub struct Argument {
    pub ident: Ident,
    pub ty: Type,
    pub role: Role,
}

pub enum Role {
    /// It travels in the request.
    Value,
    /// A buffer that the caller lends with these rights.
    Lent(Vec<Ident>),
    Call,
    /// The sender of streamed replies of this type.
    Replies(Box<Type>),
}

pub struct Output {
    /// The return type is wrapped in `coverb::Result`.
    pub fallible: bool,
    pub value: Type,
    /// The application's own error type.
    pub error: Option<Type>,
}

/// The id of the method called `name`: the 32-bit FNV-1a hash of its UTF-8 bytes.
pub fn derived_id(name: &str) -> u32 {
    name.bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

/// A variable of the generated code, which no name of the user's can shadow.
pub fn local(name: &str) -> Ident {
    Ident::new(name, Span::mixed_site())
}

impl Method {
    /// The type of its streamed replies, if it has them.
    pub fn streamed(&self) -> Option<&Type> {
        self.arguments.iter().find_map(|argument| match &argument.role {
            Role::Replies(item) => Some(&**item),
            _ => None,
        })
    }

    pub fn lent(&self) -> impl Iterator<Item = (&Ident, &[Ident])> {
        self.arguments.iter().filter_map(|argument| match &argument.role {
            Role::Lent(rights) => Some((&argument.ident, &rights[..])),
            _ => None,
        })
    }

    /// Streams and lent buffers live and die with one connection, so a channel cannot carry them.
    pub fn needs_connection(&self) -> bool {
        self.streamed().is_some() || self.lent().next().is_some()
    }

    pub fn values(&self) -> impl Iterator<Item = &Argument> {
        self.arguments.iter().filter(|argument| matches!(argument.role, Role::Value))
    }
}

impl Service {
    /// The type that encodes and decodes `ty`. Descriptors and `()` have the same form under every
    /// codec.
    fn codec_for(&self, ty: &Type) -> TokenStream {
        match self.codec {
            Codec::Postcard if is_bytes(ty) => quote!(::coverb::__private::PostcardBytes),
            Codec::Prost if !is_named(ty, "RemoteRegion") && !is_unit(ty) => {
                quote!(::coverb::__prost_codec!())
            }
            _ => quote!(::coverb::__private::Postcard),
        }
    }

    /// The path of a codec's function, placed so that a type without the trait is pointed at.
    fn function(&self, ty: &Type, name: &str) -> TokenStream {
        let (span, codec) = (ty.span(), self.codec_for(ty));
        let codec = codec.into_iter().map(|mut token| {
            token.set_span(span);
            token
        });
        let name = Ident::new(name, span);
        quote_spanned!(span=> ::coverb::__private::#name::<#(#codec)*, #ty>)
    }

    /// A `fn(&T, &mut Encoder) -> Result<(), Fault>`.
    pub fn encoder(&self, ty: &Type) -> TokenStream {
        self.function(ty, "put")
    }

    /// A `fn(&mut &[u8]) -> Result<T, Fault>`.
    pub fn decoder(&self, ty: &Type) -> TokenStream {
        self.function(ty, "take")
    }

    /// The type of a reply to `method` that carries `value`, and a function that decodes it.
    pub fn reply_decoder(&self, method: &Method, value: &Type) -> (TokenStream, TokenStream) {
        let (take_value, input) = (self.decoder(value), local("input"));
        match &method.output.error {
            None => (value.to_token_stream(), quote!(|#input| #take_value(#input))),
            Some(error) => {
                let take_error = self.decoder(error);
                (
                    quote!(::core::result::Result<#value, #error>),
                    quote!(|#input| ::coverb::__private::take_either(#input, #take_value, #take_error)),
                )
            }
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn derived_ids_are_fnv_1a() {
        assert_eq!(
            ["", "a", "foobar"].map(super::derived_id),
            [0x811c9dc5, 0xe40c292c, 0xbf9cf968]
        );
    }
}
