//! One check for all handlers, and a W3C `traceparent` that goes through two hops into `tracing`.
//!
//!     cargo run --example traced_calls [-- rdma://ADDRESS:0]

use coverb::{CallOutcome, Intercepted, Metadata, Result, Server, ServerBuilder, Status};
use tracing::{Instrument, info, info_span};

const GREET: u32 = 1;
const TOKEN: &str = "open sesame";

async fn check_token(call: Intercepted) -> Result<CallOutcome> {
    match call.metadata().get_str("token") {
        Some(TOKEN) => Ok(call.proceed().await),
        _ => Err(Status::new(401, "the token is missing or wrong").into()),
    }
}

/// The trace id, the parent's span id and the flags, if `header` is a valid `traceparent`.
fn parse(header: &str) -> Option<(u128, u64, u8)> {
    let ["00", trace, parent, flags] = header.split('-').collect::<Vec<_>>()[..] else {
        return None;
    };
    let ids = (u128::from_str_radix(trace, 16).ok()?, u64::from_str_radix(parent, 16).ok()?);
    (header.len() == 55).then_some((ids.0, ids.1, u8::from_str_radix(flags, 16).ok()?))
}

/// Runs the handler in a span of the caller's trace, and makes that the parent of nested calls.
async fn trace(service: &'static str, mut call: Intercepted) -> Result<CallOutcome> {
    let known = call.metadata().get_str("traceparent").and_then(parse);
    let ((trace, parent, flags), own) =
        (known.unwrap_or((fastrand::u128(1..), 0, 1)), fastrand::u64(1..));
    call.metadata_mut().insert("traceparent", format!("00-{trace:032x}-{own:016x}-{flags:02x}"))?;
    let [trace, parent, own] =
        [format!("{trace:032x}"), format!("{parent:016x}"), format!("{own:016x}")];
    let span = info_span!("served", service, %trace, %parent, %own);
    let outcome = call.proceed().instrument(span.clone()).await;
    span.in_scope(|| outcome.error().inspect(|error| info!("failed: {error}")));
    Ok(outcome)
}

fn service(name: &'static str) -> ServerBuilder {
    Server::builder()
        .intercept(move |call| trace(name, call))
        .intercept(check_token)
        .forward_metadata(["token", "traceparent"])
}

fn main() -> Result<()> {
    tracing_subscriber::fmt().with_target(false).with_ansi(false).init();
    let address = std::env::args().nth(1).unwrap_or(format!("shm://traced-{}", std::process::id()));
    let second =
        if address.starts_with("shm:") { format!("{address}-back") } else { address.clone() };
    let back = service("back").register_rpc_func(GREET, |call| {
        info!("greeting");
        call.reply([b"hello, ", call.request()].concat())
    });
    let back = back.listen(second)?;
    let onward = coverb::connect(back.local_addr())?;
    let front = service("front").register_rpc_func(GREET, move |call| {
        info!("passing it on");
        call.reply(onward.call(GREET, call.request()).wait()?)
    });
    let front = front.listen(address)?;

    let conn = coverb::connect(front.local_addr())?;
    let header = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
    let known =
        conn.with_metadata(Metadata::from_pairs([("token", TOKEN), ("traceparent", header)])?);
    println!("with a token: {}", String::from_utf8_lossy(&known.call(GREET, "world").wait()?));
    println!("without a token: {}", conn.call(GREET, "world").wait().expect_err("it is refused"));
    Ok(())
}
