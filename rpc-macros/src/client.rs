//! The typed client.

use crate::model::{Argument, Method, Role, Service, local};
use proc_macro2::TokenStream;
use quote::{format_ident, quote};

pub fn client(service: &Service) -> TokenStream {
    let (visibility, client) = (&service.visibility, format_ident!("{}Client", service.ident));
    let summary =
        format!("Calls the methods of [`{}`] on a connection or a channel.", service.ident);
    let methods = service.methods.iter().map(|it| method(service, it));
    quote! {
        #[doc = #summary]
        #[derive(::core::clone::Clone, ::core::fmt::Debug)]
        #visibility struct #client<CoverbTarget = ::coverb::Connection>(CoverbTarget);

        #[allow(dead_code, clippy::type_complexity, clippy::too_many_arguments)]
        impl<CoverbTarget: ::coverb::CallTarget> #client<CoverbTarget> {
            /// A client whose calls go over `target`, with its deadline.
            pub fn new(target: CoverbTarget) -> Self {
                Self(target)
            }

            /// The same client with this deadline for its calls, or none.
            #[must_use]
            pub fn with_timeout(
                &self,
                timeout: impl ::core::convert::Into<::core::option::Option<::core::time::Duration>>,
            ) -> Self {
                Self(::coverb::__private::with_timeout(&self.0, timeout.into()))
            }

            #(#methods)*
        }

        #[allow(dead_code)]
        impl #client {
            /// The connection that the calls go over.
            pub fn conn(&self) -> &::coverb::Connection {
                &self.0
            }
        }

        // Further helpers come through traits like this one, so that they take no method's name.
        impl<CoverbTarget> ::core::convert::AsRef<CoverbTarget> for #client<CoverbTarget> {
            fn as_ref(&self) -> &CoverbTarget {
                &self.0
            }
        }
    }
}

fn method(service: &Service, method: &Method) -> TokenStream {
    let Method { docs, ident, name, id, idempotent, .. } = method;
    let called =
        quote!(::coverb::__private::Called { id: #id, name: #name, idempotent: #idempotent });
    let (output, request, reply) = (local("output"), local("request"), local("reply"));
    let parameters =
        method.arguments.iter().filter_map(|Argument { ident, ty, role }| match role {
            Role::Value => Some(quote!(#ident: #ty)),
            Role::Lent(_) => Some(quote!(#ident: CoverbSource)),
            Role::Call | Role::Replies(_) | Role::Responder(_) => None,
        });
    let (codec, count, mut indices) = (service.codec, method.sent().count() as u64, 0u64..);
    let puts = method.sent().map(|argument| {
        let (Argument { ident, ty, role }, name) = (argument, argument.name());
        if let Role::Lent(_) = role {
            let index = indices.next();
            return quote!(::coverb::__private::put_lent(#output, #name, #index););
        }
        let put = service.encoder(ty);
        quote!(::coverb::__private::put_argument(#output, #name, &#ident, #put)?;)
    });
    let lent: Vec<_> = method
        .lent()
        .map(|(ident, rights)| quote!((#ident, #(::coverb::Access::#rights)|*)))
        .collect();
    let (value, take) =
        service.reply_decoder(method, method.streamed().unwrap_or(&method.output.value));
    let (result, send) = if method.streamed().is_some() {
        (
            quote!(::coverb::Replies<#value>),
            quote!(call_streaming(&self.0, #called, #request, #take)),
        )
    } else if let count @ 1.. = lent.len() {
        (
            quote!((#value, [CoverbSource; #count])),
            quote!(call_lending(&self.0, #called, #request, [#(#lent),*], #take)),
        )
    } else {
        let decode = quote!(|#reply| ::coverb::__private::finish_call(#name, #reply, #take));
        (value, quote!(call(&self.0, #called, #request, #decode)))
    };
    let generics = (!lent.is_empty()).then(|| quote!(<CoverbSource: ::coverb::Source>));
    let fallback = docs.is_empty().then(|| format!("Calls `{name}`.")).into_iter();
    quote! {
        #(#docs)*
        #(#[doc = #fallback])*
        #[inline]
        pub fn #ident #generics(&self, #(#parameters),*) -> ::coverb::Op<#result> {
            let #request = |#output: &mut ::coverb::__private::Encoder| {
                ::coverb::__private::put_request(#output, #codec, #count);
                #(#puts)*
                ::core::result::Result::Ok(())
            };
            ::coverb::__private::#send
        }
    }
}
