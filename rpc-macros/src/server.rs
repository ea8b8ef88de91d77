//! The handlers, which decode a request, run the trait's method and encode its reply.

use crate::model::{Argument, Method, Role, Service, local};
use proc_macro2::TokenStream;
use quote::quote;
use syn::{TraitItem, parse_quote};

pub fn into_service(service: &Service) -> TraitItem {
    let (this, table, executor) = (local("this"), local("table"), local("executor"));
    let name = &service.name;
    let registrations = service.methods.iter().map(|method| {
        let Method { id, name, .. } = method;
        let (streams, rpc) =
            (method.streamed().is_some(), quote!(::coverb::__private::Rpc::App(#id)));
        let (call, stream) = (local("call"), local("stream"));
        let body = if streams { streaming(service, method) } else { unary(service, method) };
        let add = match (streams, method.is_async) {
            (true, _) => quote!(add_stream(#id, move |#stream| { #body })),
            (_, true) => quote!(add_async(#rpc, #executor.filter(|it| it.runs_tasks()), async move |#call| { #body })),
            _ => quote!(add(#rpc, #executor, move |#call| { #body })),
        };
        let context = (streams && method.is_async).then(|| quote!(let #executor = #executor.cloned();));
        quote!({
            #context
            let #this = ::std::sync::Arc::clone(&#this);
            #table.name_method(#id, #streams, #name);
            #table.#add;
        })
    });
    parse_quote! {
        /// The handlers of this service, for a builder's `register_service`.
        fn into_service(self) -> ::coverb::TypedService
        where
            Self: ::core::marker::Sized + ::core::marker::Send + ::core::marker::Sync + 'static,
        {
            let #this = ::std::sync::Arc::new(self);
            ::coverb::__private::service(#name, move |#table, #executor| { #(#registrations)* })
        }
    }
}

/// Binds the arguments that the caller passes, from the bytes of `request`.
fn decode(service: &Service, method: &Method, request: TokenStream) -> TokenStream {
    let (label, codec) = (&method.name, service.codec);
    let [call, input, key] = ["call", "input", "key"].map(local);
    let idents = method.sent().map(|argument| &argument.ident);
    let (arms, checks): (Vec<_>, Vec<_>) = method
        .sent()
        .map(|argument| {
            let (Argument { ident, ty, role }, name) = (argument, argument.name());
            let (take, check) = if let Role::Lent(_) = role {
                let take = quote!(|#input| ::coverb::__private::take_lent(#input, #call.lent()));
                (take, quote!(lent((#label, #name), #ident)))
            } else {
                let take = service.decoder(ty);
                let check = quote!(argument((#label, #name), #ident, #take));
                (take, check)
            };
            (
                quote!(#name => ::coverb::__private::fill(&mut #ident, #input, #take),),
                quote!(let #ident = ::coverb::__private::#check?;),
            )
        })
        .unzip();
    quote! {
        #(let mut #idents = ::core::option::Option::None;)*
        ::coverb::__private::decode_request(#label, #codec, #request, |#key, #input| match #key {
            #(#arms)*
            _ => #input.skip(),
        })?;
        #(#checks)*
    }
}

fn invoke(service: &Service, method: &Method) -> TokenStream {
    let (this, call, sender) = (local("this"), local("call"), local("sender"));
    let arguments = method.arguments.iter().map(|Argument { ident, role, .. }| match role {
        Role::Value | Role::Lent(_) => quote!(#ident),
        Role::Call => quote!(&*#call),
        Role::Replies(_) | Role::Responder(_) => quote!(#sender),
    });
    let (service, ident) = (&service.ident, &method.ident);
    quote!(<Self as #service>::#ident(&*#this, #(#arguments),*))
}

fn unary(service: &Service, method: &Method) -> TokenStream {
    let (call, reply, output) = (local("call"), local("reply"), local("output"));
    let (name, codec, invoke) = (&method.name, service.codec, invoke(service, method));
    let decode = decode(service, method, quote!(#call.message().into()));
    let wait = method.is_async.then(|| quote!(.await));
    let check = method.output.fallible.then(|| quote!(?));
    let put_value = service.encoder(&method.output.value);
    let entry = |entry: TokenStream, put: TokenStream, is_error: bool| quote!(::coverb::__private::put_reply((#codec, ::coverb::__private::#entry), #reply, #output, #put).map(|()| #is_error));
    let value = entry(quote!(VALUE), put_value, false);
    let put = match method
        .output
        .error
        .as_ref()
        .map(|it| entry(quote!(ERROR), service.encoder(it), true))
    {
        None => value,
        Some(error) => quote!(match #reply {
            ::core::result::Result::Ok(#reply) => #value,
            ::core::result::Result::Err(#reply) => #error,
        }),
    };
    if let Some(ty) = method.deferred() {
        let sender = local("sender");
        return quote! {
            #decode
            let #sender = ::coverb::__private::respond_later::<#ty>(#name, #call, |#reply, #output| #put)?;
            #invoke #wait;
            ::core::result::Result::Ok(())
        };
    }
    quote! {
        #decode
        let #reply = &#invoke #wait #check;
        ::coverb::__private::reply(#name, #call, |#output| #put)
    }
}

fn streaming(service: &Service, method: &Method) -> TokenStream {
    let [stream, request, sender, item, output, outcome] =
        ["stream", "request", "sender", "item", "output", "outcome"].map(local);
    let (name, codec, invoke) = (&method.name, service.codec, invoke(service, method));
    let decode = decode(service, method, quote!(#request));
    let (executor, id) = (local("executor"), method.id);
    let run = if method.is_async {
        quote!(::coverb::wait(::coverb::__private::in_context(&#executor, #invoke))?)
    } else {
        invoke
    };
    let check = method.output.fallible.then(|| quote!(?));
    let put_item = service.encoder(method.streamed().expect("the method streams"));
    let put = quote!(::coverb::__private::put_reply((#codec, ::coverb::__private::VALUE), #item, #output, #put_item));
    let conclude = match method.output.error.as_ref().map(|error| service.encoder(error)) {
        None => quote!(::core::result::Result::Ok(#outcome)),
        Some(put_error) => quote! {
            ::coverb::__private::send_error((#id, #sender), #outcome, |#item, #output| {
                ::coverb::__private::put_reply((#codec, ::coverb::__private::ERROR), #item, #output, #put_error)
            })
        },
    };
    quote! {
        ::coverb::__private::serve_streaming(#name, #stream, |#item, #output| #put, |#request, #sender| {
            #decode
            let #outcome = #run #check;
            #conclude
        })
    }
}
