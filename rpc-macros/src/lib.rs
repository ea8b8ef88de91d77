//! The `service` attribute of coverb. Use it through the `coverb` crate.

mod client;
mod model;
mod parse;
mod server;
mod types;

use proc_macro::TokenStream;
use quote::quote;

/// Makes a trait a typed service.
///
/// For a trait `Store` it adds the method `into_service`, whose result a builder's
/// `register_service` takes, and defines `StoreClient`, which has a method for each of the trait's.
///
/// | attribute | on | meaning |
/// |---|---|---|
/// | `#[coverb::service(name = "…")]` | the trait | the name from which ids are derived; default: the trait's |
/// | `#[coverb::service(codec = "…")]` | the trait | `"cbor"`, the default, or `"prost"` |
/// | `#[rpc(id = 7)]` | a method | its id, in place of the derived one |
/// | `#[rpc(idempotent)]` | a method | a channel may try it again even if it may have run |
/// | `#[lent(READ \| WRITE)]` | a `RemoteRegion` argument | the caller lends a `Buffer` with these rights |
///
/// The manual's page on typed services has the forms that a method can take, and examples.
#[proc_macro_attribute]
pub fn service(options: TokenStream, item: TokenStream) -> TokenStream {
    let mut item = match syn::parse::<syn::Item>(item) {
        Ok(syn::Item::Trait(item)) => item,
        Ok(other) => {
            let fault = "`#[coverb::service]` goes on a trait";
            let error = syn::Error::new(proc_macro2::Span::call_site(), fault).into_compile_error();
            return quote!(#error #other).into();
        }
        Err(error) => return error.into_compile_error().into(),
    };
    let parsed = parse::service(options.into(), &item);
    parse::strip_attributes(&mut item);
    let rest = match parsed {
        Ok(service) => {
            item.items.push(server::into_service(&service));
            client::client(&service)
        }
        // The trait stays, so that its users do not bury this error under their own.
        Err(error) => error.into_compile_error(),
    };
    // Handlers stay on one thread, so their futures need no `Send` bound.
    quote!(#[allow(async_fn_in_trait)] #item #rest).into()
}
