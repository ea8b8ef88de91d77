//! Echo over iceoryx2 request-response: single-threaded ports, fixed segments and spinning on both sides.
//!
//! iceoryx2's work per call grows with a service's limits, so they are as tight as the run allows. Only the
//! client knows the depth and the size, so it creates the service, and the server waits for that.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use iceoryx2::prelude::*;
use peer_common::{Bench, Common, Load, Payload, Report};

/// The attribute in which the client states its payload size.
const SIZE_KEY: &str = "size";
const SETUP_PAUSE: Duration = Duration::from_millis(1);
const PATIENCE: Duration = Duration::from_secs(10);

fn node() -> Result<Node<ipc::Service>> {
    set_log_level(LogLevel::Error);
    Ok(NodeBuilder::new().signal_handling_mode(SignalHandlingMode::Disabled).create()?)
}

fn serve(flags: &Common) -> Result<()> {
    let (place, stop, node) = (flags.place("shm")?, peer_common::stop_flag()?, node()?);
    let name = place.try_into()?;
    peer_common::announce("shm", place);
    let service = loop {
        match node.service_builder(&name).request_response::<[u8], [u8]>().open() {
            Ok(service) => break service,
            Err(_) if stop.load(Relaxed) => return Ok(()),
            Err(_) => sleep(SETUP_PAUSE),
        }
    };
    let size = service
        .attributes()
        .key_value(&SIZE_KEY.try_into()?, 0)
        .context("the client stated no size")?;
    let server = service
        .server_builder()
        .initial_max_slice_len(size.to_string().parse()?)
        .max_loaned_responses_per_request(1)
        .create()?;
    while !stop.load(Relaxed) {
        while let Some(request) = server.receive()? {
            request
                .loan_slice_uninit(request.payload().len())?
                .write_from_slice(request.payload())
                .send()?;
        }
    }
    Ok(())
}

fn bench(flags: &Bench) -> Result<Report> {
    let node = node()?;
    let size = AttributeSpecifier::new()
        .define(&SIZE_KEY.try_into()?, &flags.size.to_string().as_str().try_into()?)?;
    let service = node
        .service_builder(&flags.echo_place("shm")?.try_into()?)
        .request_response::<[u8], [u8]>()
        .max_clients(1)
        .max_servers(1)
        .max_active_requests_per_client(flags.depth.get())
        .max_response_buffer_size(1)
        .max_borrowed_responses_per_pending_response(1)
        .create_with_attributes(&size)?;
    let client = service.client_builder().initial_max_slice_len(flags.size).create()?;
    let created = Instant::now();
    while service.dynamic_config().number_of_servers() == 0 {
        ensure!(created.elapsed() < PATIENCE, "no server came");
        sleep(SETUP_PAUSE);
    }

    let (mut load, payload) = (Load::new(flags), Payload::new(flags.size));
    let mut calls = VecDeque::with_capacity(flags.depth.get());
    let mut empty_polls = 0_u32;
    while !load.is_done() {
        if calls.len() < flags.depth.get()
            && let Some(due) = load.start(Instant::now())
        {
            calls.push_back((
                due,
                client.loan_slice_uninit(flags.size)?.write_from_slice(payload.bytes()).send()?,
            ));
        }
        // The server answers in order, so only the oldest call needs polling.
        let Some((due, oldest)) = calls.front() else { continue };
        if let Some(correct) = oldest.receive()?.map(|reply| payload.matches(reply.payload())) {
            load.finish(*due, Instant::now(), correct);
            calls.pop_front();
        } else {
            empty_polls = empty_polls.wrapping_add(1);
            ensure!(
                !empty_polls.is_multiple_of(1 << 16) || due.elapsed() < PATIENCE,
                "the server does not answer"
            );
        }
    }
    Ok(load.report("shm"))
}

fn main() -> Result<()> {
    peer_common::main(serve, bench)
}
