//! Once an abort has ended, no byte lands: the pages get a sentinel, which must stay.

use crate::one_sided::ends;
use crate::support::process::{Process, shell};
use crate::support::{Net, PAGE, Pages, Relay, eventually, fails, published};
use coverb::{Access, Connection, ErrorKind, Memory, Op, RemoteRegion, Server, TransferList};
use rustix::process::Signal;
use std::time::Duration;

tests![
    abort_by_the_writer_holds,
    abort_by_the_reader_holds,
    list_that_times_out_has_stopped,
    owner_aborts_one_request_while_another_goes_on,
    part_is_taken_back_while_the_rest_goes_on,
    part_of_a_published_region_is_taken_back_from_later_clients_too,
    owner_aborts_a_frozen_writer[Processes, Clear],
    writer_whose_link_is_cut_is_told_that_bytes_may_land_until_it_fences[Tcp],
    aborts_hold_over_a_slow_link_and_keep_the_connection[Tcp],
    aborts_hold_over_a_slow_wire_and_keep_the_connection[Rdma, Wire, Alone],
];

const COUNT: usize = 256;
const LEN: usize = COUNT * PAGE;

fn both() -> Access {
    Access::READ | Access::WRITE
}

/// The same pages over and over, for longer than a test runs.
fn endless(list: &TransferList) -> TransferList {
    let pieces = Vec::from_iter(list.iter());
    TransferList::new(pieces.into_iter().cycle().take(TransferList::MAX_PIECES)).unwrap()
}

/// Starts to write, and returns once some of it has landed.
fn under_way(
    conn: &Connection,
    pages: &Pages,
    region: RemoteRegion,
    list: &TransferList,
) -> Op<Memory> {
    let (_, first, _) = list.iter().next().unwrap();
    let page = pages.target.slice(first..first + 64).unwrap();
    page.copy_in(0, &[0; 64]).unwrap();
    let write = conn.write_list(pages.source.clone(), region, &endless(list));
    eventually("the first page lands", || page.to_vec() != [0; 64]);
    write
}

/// Whatever was on its way on the connection has arrived after this.
fn flush(conn: &Connection) {
    (0..2).for_each(|_| Net::echoes(conn));
}

fn abort_by_the_writer_holds(net: Net) {
    let pages = Pages::new(COUNT);
    let (_server, conn, region) = published(net, &pages.target, both());
    for _ in 0..3 {
        under_way(&conn, &pages, region, &pages.list).abort().wait().unwrap();
        pages.reuse(LEN);
        flush(&conn);
        pages.assert_reused(LEN);
    }
}

fn abort_by_the_reader_holds(net: Net) {
    let pages = Pages::new(COUNT);
    let (_server, conn, region) = published(net, &pages.source, Access::READ);
    for _ in 0..3 {
        let mut read = conn.read_list(pages.target.clone(), region, &endless(&pages.list));
        Net::echoes(&conn);
        read.cancel();
        assert!(fails(read.wait(), ErrorKind::Cancelled, "").has_stopped());
        assert!(pages.target.settled().has_ended());
        pages.reuse(LEN);
        flush(&conn);
        pages.assert_reused(LEN);
    }
}

fn list_that_times_out_has_stopped(net: Net) {
    let pages = Pages::new(COUNT);
    let (_server, conn, region) = published(net, &pages.target, both());
    let write = conn.with_timeout(Duration::from_millis(20)).write_list(
        pages.source.clone(),
        region,
        &endless(&pages.list),
    );
    assert!(fails(write.wait(), ErrorKind::DeadlineExceeded, "").has_stopped());
    pages.reuse(LEN);
    flush(&conn);
    pages.assert_reused(LEN);
}

/// Aborts a request for the first half of the pages by `abort`, with one for the rest behind it.
fn abort_half(
    conn: &Connection,
    pages: &Pages,
    [doomed, other]: [RemoteRegion; 2],
    abort: impl FnOnce(),
    why: &str,
) {
    let [low, high] = [0..COUNT / 2, COUNT / 2..COUNT].map(Pages::scattered);
    let write = under_way(conn, pages, doomed, &low);
    let behind = conn.write_list(pages.source.clone(), other, &high);
    abort();
    pages.reuse(LEN / 2);
    assert!(fails(write.wait(), ErrorKind::BadAccess, why).has_stopped());
    // One that starts late is refused too.
    fails(conn.write_list(pages.source.clone(), doomed, &low).wait(), ErrorKind::BadAccess, why);
    behind.wait().unwrap();
    flush(conn);
    pages.assert_reused(LEN / 2);
    assert!(pages.has_landed(&high));
}

fn revoke_one(conn: &Connection, owner: &Connection, pages: &Pages) {
    let [doomed, other] = [(); 2].map(|()| owner.expose(pages.target.clone(), both()).unwrap());
    Net::echoes(conn);
    abort_half(
        conn,
        pages,
        [doomed.remote(), other.remote()],
        || drop(doomed.revoke().wait().unwrap()),
        "revoked",
    );
}

fn take_back_half(conn: &Connection, owner: &Connection, pages: &Pages) {
    let region = owner.expose(pages.target.clone(), both()).unwrap();
    Net::echoes(conn);
    abort_half(
        conn,
        pages,
        [region.remote(); 2],
        || region.take_back(..LEN / 2).wait().unwrap(),
        "taken these bytes back",
    );
    region.give_back(..PAGE).unwrap();
    Net::echoes(conn);
    let write = |count| {
        conn.write_list(
            pages.source.clone(),
            region.remote(),
            &TransferList::pages(0..count, 0..count, PAGE).unwrap(),
        )
        .wait()
    };
    write(1).unwrap();
    assert_eq!(write(2).unwrap_err().piece(), Some(1));
    fails(region.take_back(..LEN + 1).wait(), ErrorKind::BadAccess, "out of bounds");
}

fn owner_aborts_one_request_while_another_goes_on(net: Net) {
    let (_server, conn, owner) = ends(net, net.server());
    revoke_one(&conn, &owner, &Pages::new(COUNT));
}

fn part_is_taken_back_while_the_rest_goes_on(net: Net) {
    let (_server, conn, owner) = ends(net, net.server());
    take_back_half(&conn, &owner, &Pages::new(COUNT));
}

fn part_of_a_published_region_is_taken_back_from_later_clients_too(net: Net) {
    let pages = Pages::new(COUNT);
    let (server, conn, region) = published(net, &pages.target, both());
    abort_half(
        &conn,
        &pages,
        [region; 2],
        || server.handle().take_back(1, ..LEN / 2).wait().unwrap(),
        "taken",
    );
    let later = net.connect(&server);
    let region = later.open_region(1).wait().unwrap();
    let write = || later.write(pages.source.slice(..8).unwrap(), region.at(0)).wait();
    fails(write(), ErrorKind::BadAccess, "taken these bytes back");
    server.handle().give_back(1, ..).unwrap();
    Net::echoes(&later);
    write().unwrap();
    fails(server.handle().take_back(2, ..).wait(), ErrorKind::NotFound, "no region 2");
}

fn owner_aborts_a_frozen_writer(net: Net) {
    fn writer(net: Net, address: &str) {
        let (conn, pages) = (net.client().connect(address).unwrap(), Pages::new(COUNT));
        let (region, list) = (conn.open_region(1).wait().unwrap(), endless(&pages.list));
        while conn.write_list(pages.source.clone(), region, &list).wait().is_ok() {}
        println!("stopped");
    }
    // Elsewhere an shm writer that is frozen in a copy is waited for.
    let rounds =
        if cfg!(target_arch = "x86_64") || net.0 != coverb::Transport::Shm { 2 } else { 0 };
    for round in 0..rounds {
        let pages = Pages::new(COUNT);
        let server =
            net.serve(net.server().silence_limit(Duration::from_secs(Net::scale(2, 5) as u64)));
        server.handle().publish(1, pages.target.clone(), both()).unwrap();
        let mut writer = Process::start(net, writer, &server.local_addr().to_string());
        eventually("every page lands", || pages.has_landed(&pages.list));
        writer.freeze();
        match round {
            0 => drop(server.handle().withdraw(1).wait().unwrap()),
            _ => server.handle().take_back(1, ..).wait().unwrap(),
        }
        pages.reuse(LEN);
        writer.signal(Signal::CONT);
        assert_eq!(writer.line(), "stopped");
        pages.assert_reused(LEN);
    }
}

fn writer_whose_link_is_cut_is_told_that_bytes_may_land_until_it_fences(net: Net) {
    let (pages, server) = (Pages::new(COUNT), net.serve(net.server()));
    server.handle().publish(1, pages.target.clone(), both()).unwrap();
    let relay = Relay::slow(&server, 4e6);
    let conn = net.client().silence_limit(Duration::from_secs(1)).connect(&relay.address).unwrap();
    let token = conn.fence_token().wait().unwrap();
    let write = under_way(&conn, &pages, conn.open_region(1).wait().unwrap(), &pages.list);
    relay.stall(true);
    assert!(!fails(write.abort().wait(), ErrorKind::Closed, "not confirmed").has_stopped());

    let other = net.connect(&server);
    other.fence(token).wait().unwrap();
    pages.reuse(LEN);
    assert_eq!(server.handle().connections().len(), 1);
    relay.stall(false);
    other.fence(token).wait().unwrap();
    pages.assert_reused(LEN);
    fails(net.pair(net.server()).1.fence(token).wait(), ErrorKind::NotFound, "another server's");
}

fn every_abort(server: &Server, conn: &Connection) {
    let (owner, pages) = (server.handle().connections().remove(0), Pages::new(COUNT));
    revoke_one(conn, &owner, &pages);
    take_back_half(conn, &owner, &pages);
    let region = owner.expose(pages.target.clone(), both()).unwrap();
    Net::echoes(conn);
    under_way(conn, &pages, region.remote(), &pages.list).abort().wait().unwrap();
    pages.reuse(LEN);
    flush(conn);
    pages.assert_reused(LEN);
}

fn aborts_hold_over_a_slow_link_and_keep_the_connection(net: Net) {
    let server = net.serve(net.server());
    let relay = Relay::slow(&server, 4e6);
    every_abort(&server, &net.client().connect(&relay.address).unwrap());
}

fn aborts_hold_over_a_slow_wire_and_keep_the_connection(net: Net) {
    let server =
        net.server().listen(format!("rdma://{}:0", std::env::var("RDMA_ADDR_B").unwrap())).unwrap();
    let conn = net.client().device("rxa").connect(server.local_addr()).unwrap();
    shell("tc qdisc replace dev va root netem rate 16mbit delay 10ms");
    every_abort(&server, &conn);
    shell("tc qdisc del dev va root");
}
