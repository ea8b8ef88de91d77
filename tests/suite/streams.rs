//! Byte streams: order, flow control, posted operations and every way of ending.

use crate::support::process::{Process, example};
use crate::support::{Events, Gate, Net, eventually, fails, noise, settles};
use coverb::{Connection, Error, ErrorKind, Server, ServerBuilder, Status, Stream};
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::time::Duration;

tests![
    dropped_full_reads_skip_no_byte_unnoticed,
    handler_that_returns_ok_delivers_what_it_wrote,
    closing_the_connection_delivers_what_streams_have_written,
    handler_is_cancelled_however_its_peer_leaves,
    handler_finishes_with_what_was_delivered_before_its_peer_left,
    close_that_overtakes_its_bytes_does_not_cancel_the_handler,
    handler_that_has_closed_its_end_is_cancelled_when_its_peer_does,
    cancelled_full_read_leaves_its_bytes,
    write_to_an_aborted_stream_admits_that_earlier_bytes_may_have_counted,
    echo_returns_pieces_of_every_size_in_order,
    many_streams_share_a_connection,
    server_opens_a_stream_to_the_client,
    chunks_fit_the_smallest_message_limit,
    vectored_forms_span_their_slices,
    futures_traits_read_and_write,
    tokio_traits_read_and_write,
    slow_reader_slows_only_its_writer,
    posted_operations_run_unattended_and_report_progress,
    failed_posted_read_leaves_its_bytes,
    cancelled_posted_write_aborts_the_stream,
    posted_operations_are_bounded,
    close_delivers_pending_writes_and_stops_the_peers,
    finished_stream_delivers_after_its_handles_are_dropped,
    drop_and_abort_are_never_a_clean_end,
    handlers_error_or_panic_reaches_the_peer,
    end_of_the_connection_is_never_a_clean_end,
    killed_peer_is_an_error[Processes],
    unknown_and_doubled_ids_are_errors,
    stream_count_is_bounded,
    streams_count_as_handlers_and_their_data_needs_none,
    file_copy_example_copies[Clear, Processes],
];

const ECHO: u32 = 1;
const KEEP: u32 = 2;
/// More than a window and a send buffer together.
const PLENTY: usize = 700_000;

fn echo(mut stream: Stream) -> coverb::Result<()> {
    io::copy(&mut stream.clone(), &mut stream)?;
    stream.close().wait()
}

fn close_that_overtakes_its_bytes_does_not_cancel_the_handler(net: Net) {
    let counts = Events::new();
    let report = counts.clone();
    let (_server, conn) = net.pair(net.server().register_stream_func(1, move |mut stream| {
        // This fails once the peer has said that it reads no more.
        while stream.write_all(&[0; 1000]).is_ok() {}
        coverb::sleep(Duration::from_millis(1)).wait()?;
        report.send(io::copy(&mut stream, &mut io::sink())?);
        Ok(())
    }));
    let stream = conn.open_stream(1).wait().unwrap();
    let (write, close) = (stream.post_write(noise(1, PLENTY)), stream.close());
    write.wait().and_then(|_| close.wait()).unwrap();
    assert_eq!(counts.next(), PLENTY as u64);
}

fn handler_that_has_closed_its_end_is_cancelled_when_its_peer_does(net: Net) {
    let (gate, endings) = (Gate::new(), Events::new());
    let (held, report) = (gate.clone(), endings.clone());
    let (_server, conn) = net.pair(net.server().register_stream_func(1, move |stream| {
        stream.close().wait()?;
        report.send(held.pass());
        Ok(())
    }));
    let stream = conn.open_stream(1).wait().unwrap();
    gate.arrived.reaches(1);
    stream.close().wait().unwrap();
    fails(endings.next(), ErrorKind::Cancelled, "gone");
}

/// A connection on which a test can hold both ends of a stream.
struct Rig {
    server: Server,
    conn: Connection,
    accepted: Events<Stream>,
}

impl Rig {
    fn new(net: Net) -> Rig {
        Rig::with(net, net.server())
    }

    fn with(net: Net, server: ServerBuilder) -> Rig {
        let accepted = Events::new();
        let keep = accepted.clone();
        let server =
            server.register_stream_func(ECHO, echo).register_stream_func(KEEP, move |it| {
                keep.send(it);
                Ok(())
            });
        let (server, conn) = net.pair(server);
        Rig { server, conn, accepted }
    }

    fn open(&self, id: u32) -> Stream {
        self.conn.open_stream(id).wait().unwrap()
    }

    fn ends(&self) -> (Stream, Stream) {
        (self.open(KEEP), self.accepted.next())
    }
}

fn rest(stream: &mut Stream) -> coverb::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).map(|_| bytes).map_err(Error::from)
}

#[track_caller]
fn echoes(mut stream: Stream, bytes: &[u8]) {
    let (written, finished) = (stream.post_write(bytes), stream.finish());
    assert!(rest(&mut stream).unwrap() == bytes);
    assert_eq!(written.wait().unwrap(), bytes.len());
    finished.wait().and(stream.close().wait()).unwrap();
}

fn echo_returns_pieces_of_every_size_in_order(net: Net) {
    let rig = Rig::new(net);
    let (mut stream, bytes) = (rig.open(ECHO), noise(1, Net::scale(3_000_000, PLENTY)));
    let (mut writer, mut left, mut rng) = (stream.clone(), &bytes[..], fastrand::Rng::with_seed(1));
    std::thread::scope(|scope| {
        scope.spawn(move || {
            while !left.is_empty() {
                let most = left.len().min(1 << rng.u32(0..18));
                let piece = left.split_off(..rng.usize(1..=most)).unwrap();
                match rng.bool() {
                    true => writer.write_all(piece).unwrap(),
                    false => writer.post_write(piece).detach().unwrap(),
                }
            }
            writer.finish().wait().unwrap();
        });
        assert!(rest(&mut stream).unwrap() == bytes);
    });
    stream.close().wait().unwrap();
    settles(&rig.conn);
}

fn many_streams_share_a_connection(net: Net) {
    let rig = Rig::with(net, net.server().max_calls_per_connection(4));
    let opening: Vec<_> = (0..Net::scale(100, 12)).map(|_| rig.conn.open_stream(ECHO)).collect();
    let running = opening.into_iter().enumerate().map(|(index, open)| {
        let (stream, bytes) = (open.wait().unwrap(), noise(index as u64, index * 997));
        (stream.post_write(&bytes), stream.post_read(bytes.len()), stream, bytes)
    });
    for (written, read, stream, bytes) in running.collect::<Vec<_>>() {
        assert!(read.wait().unwrap() == bytes);
        written.wait().and(stream.close().wait()).unwrap();
    }
}

fn server_opens_a_stream_to_the_client(net: Net) {
    let server = net.serve(net.server().register_rpc_func(1, |call| {
        echoes(call.conn().open_stream(ECHO).wait()?, call.request());
        call.reply(&[])
    }));
    let conn = net.client().register_stream_func(ECHO, echo).connect(server.local_addr()).unwrap();
    conn.call(1, noise(2, 100_000)).wait().unwrap();
}

fn chunks_fit_the_smallest_message_limit(net: Net) {
    let rig = Rig::with(net, net.server().max_message_size(1024));
    echoes(rig.open(ECHO), &noise(3, 20_000));
}

fn vectored_forms_span_their_slices(net: Net) {
    let rig = Rig::new(net);
    let (mut near, mut far) = rig.ends();
    let slices = [&b"ab"[..], b"", b"cde"].map(IoSlice::new);
    assert_eq!(near.write_vectored(&slices).unwrap(), 5);
    near.flush().unwrap();
    let (mut first, mut second) = ([0; 3], [0; 3]);
    let mut buffers = [&mut first[..], &mut [], &mut second].map(IoSliceMut::new);
    assert_eq!(far.read_vectored(&mut buffers).unwrap(), 5);
    assert_eq!((&first, &second), (b"abc", b"de\0"));
    assert_eq!((far.read(&mut []).unwrap(), far.write(&[]).unwrap()), (0, 0));
}

fn futures_traits_read_and_write(net: Net) {
    use futures_lite::{AsyncReadExt, AsyncWriteExt, future};
    let rig = Rig::new(net);
    let (mut reader, bytes, mut echoed) = (rig.open(ECHO), noise(4, PLENTY), Vec::new());
    let mut writer = reader.clone();
    let write = async {
        AsyncWriteExt::write_all(&mut writer, &bytes).await?;
        AsyncWriteExt::close(&mut writer).await
    };
    future::block_on(future::try_zip(write, AsyncReadExt::read_to_end(&mut reader, &mut echoed)))
        .unwrap();
    assert!(echoed == bytes);
}

fn tokio_traits_read_and_write(net: Net) {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let rig = Rig::new(net);
    let (bytes, mut echoed) = (noise(5, 300_000), Vec::new());
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
        let (mut reader, mut writer) = tokio::io::split(rig.conn.open_stream(ECHO).await.unwrap());
        let bytes = bytes.clone();
        let write =
            tokio::spawn(
                async move { writer.write_all(&bytes).await.and(writer.shutdown().await) },
            );
        reader.read_to_end(&mut echoed).await.unwrap();
        write.await.unwrap().unwrap();
    });
    assert!(echoed == bytes);
}

fn slow_reader_slows_only_its_writer(net: Net) {
    let rig = Rig::new(net);
    let ((near, mut far), bytes) = (rig.ends(), noise(6, PLENTY));
    let (mut hasty, mut written) = (near.with_timeout(Duration::from_millis(20)), 0);
    eventually("the window and the send buffer are full", || {
        match hasty.write(&bytes[written..]) {
            Ok(count) => {
                written += count;
                false
            }
            Err(error) => error.kind() == io::ErrorKind::TimedOut && written >= 512 << 10,
        }
    });
    assert_eq!(written, 512 << 10);
    Net::echoes(&rig.conn);
    echoes(rig.open(ECHO), b"another stream");
    let (posted, closed) = (near.post_write(&bytes[written..]), near.close());
    assert!(rest(&mut far).unwrap() == bytes);
    posted.wait().and(closed.wait()).unwrap();
}

fn posted_operations_run_unattended_and_report_progress(net: Net) {
    let rig = Rig::new(net);
    let ((near, far), bytes, reports) = (rig.ends(), noise(7, PLENTY), Events::new());
    let report = |reports: Events<u64>| move |done| reports.send(done);
    let rises_to = |total: usize| {
        let counts: Vec<_> =
            std::iter::from_fn(|| (!reports.is_empty()).then(|| reports.next())).collect();
        assert!(counts.is_sorted_by(|a, b| a < b) && counts.last() == Some(&(total as u64)));
    };
    let first = far.post_read(10);
    let second = far.post_read(PLENTY - 10).on_progress(report(reports.clone()));
    near.post_write(&bytes).on_progress(report(reports.clone())).wait().unwrap();
    rises_to(PLENTY);
    assert!(second.wait().unwrap() == bytes[10..] && first.wait().unwrap() == bytes[..10]);
    rises_to(PLENTY - 10);

    let mut read = far.post_read(6).on_progress(report(reports.clone()));
    near.post_write(b"half").wait().unwrap();
    eventually("the half is reported", || {
        assert!(
            futures_lite::future::block_on(futures_lite::future::poll_once(&mut read)).is_none()
        );
        !reports.is_empty()
    });
    rises_to(4);
}

fn failed_posted_read_leaves_its_bytes(net: Net) {
    let rig = Rig::new(net);
    let (near, mut far) = rig.ends();
    near.post_write(b"abcdef").wait().unwrap();
    eventually("a late read has got all that there is", || {
        let late = far.with_timeout(Duration::from_millis(1)).post_read(7).wait();
        fails(late, ErrorKind::DeadlineExceeded, "").bytes_done() == 6
    });
    let (dropped, next) = (far.post_read(7), far.post_read(2));
    drop(dropped);
    assert_eq!(next.wait().unwrap(), b"ab");
    near.finish().wait().unwrap();
    fails(far.post_read(5).wait(), ErrorKind::UnexpectedEof, "after 4 of 5 bytes");
    assert_eq!(rest(&mut far).unwrap(), b"cdef");
}

fn write_to_an_aborted_stream_admits_that_earlier_bytes_may_have_counted(net: Net) {
    let rig = Rig::new(net);
    let (mut near, far) = rig.ends();
    far.abort(Status::new(413, "too much"));
    let written = near.write_all(&vec![0; PLENTY]).map_err(Error::from);
    assert!(fails(written, ErrorKind::Application, "too much").may_have_run());
}

fn cancelled_posted_write_aborts_the_stream(net: Net) {
    let rig = Rig::new(net);
    let (near, mut far) = rig.ends();
    drop(near.post_write(vec![0; PLENTY]));
    fails(near.close().wait(), ErrorKind::Cancelled, "posted write");
    fails(rest(&mut far), ErrorKind::Cancelled, "posted write");
}

fn posted_operations_are_bounded(net: Net) {
    let rig = Rig::new(net);
    let (near, _far) = rig.ends();
    let _reads: Vec<_> = (0..1024).map(|_| near.post_read(1)).collect();
    fails(near.post_read(1).wait(), ErrorKind::Overloaded, "1024 reads");
    let _writes: Vec<_> =
        (0..1024).map(|it| near.post_write(vec![0; if it == 0 { PLENTY } else { 1 }])).collect();
    fails(near.post_write(b"x").wait(), ErrorKind::Overloaded, "1024 writes");
    fails(near.post_read(usize::MAX).wait(), ErrorKind::InvalidInput, "length");
}

fn close_delivers_pending_writes_and_stops_the_peers(net: Net) {
    let rig = Rig::new(net);
    let (mut near, mut far) = rig.ends();
    let (unread, waiting) = (far.post_write(vec![0; PLENTY]), near.post_read(2 * PLENTY));
    near.write_all(b"last words").unwrap();
    near.close().wait().unwrap();
    fails(waiting.wait(), ErrorKind::Closed, "closed by this side");
    fails(near.post_write(b"x").wait(), ErrorKind::InvalidInput, "closed for writing");
    drop(unread);
    fails(far.post_write(b"x").wait(), ErrorKind::Closed, "peer has closed");
    assert_eq!(rest(&mut far).unwrap(), b"last words");

    let (near, far) = rig.ends();
    let unread = far.post_write(vec![0; PLENTY]);
    near.close().wait().unwrap();
    fails(unread.wait(), ErrorKind::Closed, "peer has closed");
    fails(far.close().wait(), ErrorKind::Closed, "peer has closed");
}

fn finished_stream_delivers_after_its_handles_are_dropped(net: Net) {
    let rig = Rig::new(net);
    let ((mut near, mut far), bytes) = (rig.ends(), noise(8, 400_000));
    near.write_all(&bytes).unwrap();
    drop((near.finish(), near, rig.conn));
    assert!(rest(&mut far).unwrap() == bytes);
    far.conn().closed().wait().unwrap();
}

fn drop_and_abort_are_never_a_clean_end(net: Net) {
    let rig = Rig::new(net);
    let (near, mut far) = rig.ends();
    near.post_write(b"ab").wait().unwrap();
    drop(near);
    assert_eq!(far.post_read(2).wait().unwrap(), b"ab");
    fails(rest(&mut far), ErrorKind::Cancelled, "dropped without a close");

    let (mut near, far) = rig.ends();
    far.abort(Status::new(7, "disk full"));
    assert_eq!(rest(&mut near).unwrap_err().status(), Some(&Status::new(7, "disk full")));
    fails(near.close().wait(), ErrorKind::Application, "disk full");
    settles(&rig.conn);
}

fn handlers_error_or_panic_reaches_the_peer(net: Net) {
    let server = (net.server())
        .register_stream_func(3, |_| Err(Status::new(4, "no").into()))
        .register_stream_func(4, |_| Err(io::Error::other("bad\nluck").into()))
        .register_stream_func(5, |_| panic!("on purpose"));
    let rig = Rig::with(net, server);
    fails(rest(&mut rig.open(3)), ErrorKind::Application, "status 4: no");
    fails(rest(&mut rig.open(4)), ErrorKind::Handler, "stream 4 failed;");
    fails(rest(&mut rig.open(5)), ErrorKind::Handler, "stream 5 panicked;");
    Net::echoes(&rig.conn);
}

fn end_of_the_connection_is_never_a_clean_end(net: Net) {
    let rig = Rig::new(net);
    let (mut near, mut far) = rig.ends();
    let stuck = far.post_write(vec![0; PLENTY]);
    rig.conn.close().wait().unwrap();
    fails(rest(&mut far), ErrorKind::Closed, "connection ended");
    fails(rest(&mut near), ErrorKind::Closed, "connection ended");
    fails(stuck.wait(), ErrorKind::Closed, "connection ended");
    fails(rig.conn.open_stream(ECHO).wait(), ErrorKind::Closed, "connection ended");

    let mut idle = net.connect(&rig.server).open_stream(ECHO).wait().unwrap();
    drop(rig.server);
    rest(&mut idle).unwrap_err();
}

fn killed_peer_is_an_error(net: Net) {
    fn write_and_stay(net: Net, address: &str) {
        let stream = net.client().connect(address).unwrap().open_stream(KEEP).wait().unwrap();
        stream.post_write(b"partial").wait().and(stream.post_read(1).wait()).unwrap();
    }
    let rig = Rig::new(net);
    let child = Process::start(net, write_and_stay, &rig.server.local_addr().to_string());
    let mut stream = rig.accepted.next();
    assert_eq!(stream.post_read(7).wait().unwrap(), b"partial");
    drop(child);
    fails(rest(&mut stream), ErrorKind::Closed, "connection ended");
}

fn unknown_and_doubled_ids_are_errors(net: Net) {
    let rig = Rig::new(net);
    fails(rig.conn.open_stream(Net::ECHO).wait(), ErrorKind::UnknownRpc, "opening stream 999");
    settles(&rig.conn);
    let doubled = net.server().register_stream_func(1, echo).register_stream_func(1, echo);
    fails(doubled.listen(net.address()), ErrorKind::InvalidInput, "stream 1 is registered twice");
}

fn stream_count_is_bounded(net: Net) {
    let rig = Rig::new(net);
    let opening: Vec<_> = (0..1024).map(|_| rig.conn.open_stream(KEEP)).collect();
    let mut streams: Vec<_> = opening.into_iter().map(|open| open.wait().unwrap()).collect();
    fails(rig.conn.open_stream(KEEP).wait(), ErrorKind::Overloaded, "1024 streams");
    // The server counts a stream for as long as it holds its own end.
    streams.remove(0).close().wait().unwrap();
    eventually("the server is the one to refuse", || {
        let refusal = fails(rig.conn.open_stream(KEEP).wait(), ErrorKind::Overloaded, "streams");
        refusal.to_string().contains("the peer is at its limit")
    });
    drop(rig.accepted.next());
    eventually("there is room again", || rig.conn.open_stream(KEEP).wait().is_ok());
}

fn streams_count_as_handlers_and_their_data_needs_none(net: Net) {
    let rig = Rig::with(net, net.server().max_handlers(1));
    let stream = rig.open(ECHO);
    fails(rig.conn.open_stream(ECHO).wait(), ErrorKind::Overloaded, "limit of handlers");
    echoes(stream, b"patience");
}

fn file_copy_example_copies(net: Net) {
    let (folder, bytes) = (tempfile::tempdir().unwrap(), noise(9, Net::scale(5_000_000, 300_000)));
    let [source, target] = ["a", "b"].map(|it| folder.path().join(it).display().to_string());
    std::fs::write(&source, &bytes).unwrap();
    let printed = example("file_copy", &[&source, &target, &net.address()]);
    assert!(printed.contains(&format!("{:08x}", crc32fast::hash(&bytes))), "{printed}");
    assert!(std::fs::read(target).unwrap() == bytes);
}

fn cancelled_full_read_leaves_its_bytes(net: Net) {
    let rig = Rig::new(net);
    let (near, far) = rig.ends();
    near.post_write(b"abcdef").wait().unwrap();
    assert_eq!(far.post_read(1).wait().unwrap(), b"a");
    drop(far.post_read(2));
    far.post_read(3).cancel();
    assert_eq!(far.post_read(5).wait().unwrap(), b"bcdef");
}

fn dropped_full_reads_skip_no_byte_unnoticed(net: Net) {
    let rig = Rig::new(net);
    let (near, mut far) = rig.ends();
    near.post_write(b"abcdefgh").wait().and(near.finish().wait()).unwrap();
    drop([far.post_read(2), far.post_read(2)]);
    assert_eq!(far.post_read(1).wait().unwrap(), b"a");
    let (first, second) = (far.post_read(2), far.post_read(2));
    assert_eq!(second.wait().unwrap(), b"de");
    drop(first);
    fails(rest(&mut far), ErrorKind::Cancelled, "dropped after later bytes");
}

fn handler_that_returns_ok_delivers_what_it_wrote(net: Net) {
    let write = |mut stream: Stream| Ok(stream.write_all(&noise(1, PLENTY))?);
    let rig = Rig::with(net, net.server().register_stream_func(3, write));
    assert!(rest(&mut rig.open(3)).unwrap() == noise(1, PLENTY));
}

fn closing_the_connection_delivers_what_streams_have_written(net: Net) {
    let rig = Rig::new(net);
    let ((mut near, mut far), bytes) = (rig.ends(), noise(2, 500_000));
    near.write_all(&bytes).unwrap();
    let (_finished, closed) = (near.finish(), rig.conn.close());
    assert!(rest(&mut far).unwrap() == bytes);
    closed.wait().unwrap();
}

fn handler_is_cancelled_however_its_peer_leaves(net: Net) {
    let endings = Events::new();
    let report = endings.clone();
    let server = net.serve(net.server().register_stream_func(1, move |_stream| {
        report.send(coverb::wait(std::future::pending::<()>()));
        Ok(())
    }));
    let departures: [fn(Stream); _] = [
        drop,
        |stream| stream.close().wait().unwrap(),
        |stream| stream.abort(Status::new(1, "no")),
        |stream| stream.conn().close().wait().unwrap(),
    ];
    for depart in departures {
        let conn = net.connect(&server);
        depart(conn.open_stream(1).wait().unwrap());
        fails(endings.next(), ErrorKind::Cancelled, "peer has gone");
    }
}

fn handler_finishes_with_what_was_delivered_before_its_peer_left(net: Net) {
    let (gate, uploads) = (Gate::new(), Events::new());
    let (held, report) = (gate.clone(), uploads.clone());
    let server = net.server().timeout(Duration::from_millis(200));
    let (_server, conn) = net.pair(server.register_stream_func(1, move |mut stream| {
        held.pass()?;
        // No timer of the server's ends the work, however long it takes.
        let work = || coverb::sleep(Duration::from_millis(500)).wait();
        report.send(rest(&mut stream).and_then(|bytes| work().map(|()| bytes)));
        Ok(())
    }));
    let mut stream = conn.open_stream(1).wait().unwrap();
    stream.write_all(b"upload").unwrap();
    stream.close().wait().and(conn.close().wait()).unwrap();
    gate.open();
    assert_eq!(uploads.next().unwrap(), b"upload");
}
