//! A service once it has been checked.

use crate::types::{Output, arguments_of, is_byte_array, is_named, is_unit};
use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::ext::IdentExt;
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
    Cbor,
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
    /// The duty to reply later, with this type.
    Responder(Box<Type>),
}

/// The id of the method called `name`: the 32-bit FNV-1a hash of its UTF-8 bytes.
pub fn derived_id(name: &str) -> u32 {
    name.bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

/// A variable of the generated code, which no name of the user's can shadow.
pub fn local(name: &str) -> Ident {
    Ident::new(name, Span::mixed_site())
}

impl Argument {
    /// Its name on the wire. Marking it as unused, or as a raw identifier, does not change that.
    pub fn name(&self) -> String {
        self.ident.unraw().to_string().trim_start_matches('_').into()
    }
}

impl ToTokens for Codec {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        tokens.extend(match self {
            Codec::Cbor => quote!(::coverb::__private::Codec::Cbor),
            Codec::Prost => quote!(::coverb::__private::Codec::Prost),
        });
    }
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

    /// The type of its reply, if that is given through a responder.
    pub fn deferred(&self) -> Option<&Type> {
        self.arguments.iter().find_map(|argument| match &argument.role {
            Role::Responder(reply) => Some(&**reply),
            _ => None,
        })
    }

    /// The arguments that the caller passes.
    pub fn sent(&self) -> impl Iterator<Item = &Argument> {
        self.arguments.iter().filter(|it| matches!(it.role, Role::Value | Role::Lent(_)))
    }
}

impl Service {
    /// The type that encodes and decodes `ty`, unless that is left to serde. Descriptors and `()`
    /// have the same form under every codec.
    fn own_codec(&self, ty: &Type) -> Option<TokenStream> {
        match self.codec {
            Codec::Cbor => is_byte_array(ty).then(|| quote!(::coverb::__private::ByteArray)),
            Codec::Prost if is_named(ty, "RemoteRegion") || is_unit(ty) => None,
            Codec::Prost => Some(quote!(::coverb::__prost_codec!())),
        }
    }

    fn codec_for(&self, ty: &Type) -> TokenStream {
        let own = match arguments_of(ty, "Option").as_deref() {
            Some([inner]) => {
                self.own_codec(inner).map(|codec| quote!(::coverb::__private::Optional<#codec>))
            }
            _ => self.own_codec(ty),
        };
        own.unwrap_or_else(|| quote!(::coverb::__private::Cbor))
    }

    /// The path of a codec's function, placed so that a type without the trait is pointed at.
    /// It is called from a closure, since passing it on would repeat that error.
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
        let (put, [value, output]) = (self.function(ty, "put"), ["value", "output"].map(local));
        quote!(|#value, #output| #put(#value, #output))
    }

    /// A `fn(&mut Decoder) -> Result<T, Fault>`.
    pub fn decoder(&self, ty: &Type) -> TokenStream {
        let (take, input) = (self.function(ty, "take"), local("input"));
        quote!(|#input| #take(#input))
    }

    /// The type of a reply to `method` that carries `value`, and a function that decodes it.
    pub fn reply_decoder(&self, method: &Method, value: &Type) -> (TokenStream, TokenStream) {
        let (codec, take_value, bytes) = (self.codec, self.decoder(value), local("bytes"));
        match &method.output.error {
            None => (
                value.to_token_stream(),
                quote!(|#bytes| ::coverb::__private::take_value(#codec, #bytes, #take_value)),
            ),
            Some(error) => {
                let take_error = self.decoder(error);
                (
                    quote!(::core::result::Result<#value, #error>),
                    quote!(|#bytes| ::coverb::__private::take_either(#codec, #bytes, #take_value, #take_error)),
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
