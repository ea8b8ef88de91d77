//! Addresses, the handshake and the ways in which a connection ends.

use std::net::SocketAddr;

use coverb_device_model::ffi::*;
use coverb_device_model::sys::*;
use coverb_device_model::{DEVICE_IP, Profile};

use crate::end::{End, Sizes, Work};
use crate::rig::{Event, Id, Rig, errno, new_channel, read, readable};

#[test]
fn a_port_is_taken_until_its_id_is_destroyed() {
    let rig = Rig::new(Profile::MLX5, 1);
    let (listener, other) = (rig.listener(), Id::new());
    let wildcard = ([0; 4], listener.source().port()).into();
    assert_eq!((other.bind(wildcard), errno()), (-1, libc::EADDRINUSE));
    rdma_destroy_id(listener.0);
    assert_eq!(other.bind(wildcard), 0);
    assert!(read(other.0).verbs.is_null());
}

#[test]
fn only_the_devices_address_has_a_route() {
    let rig = Rig::new(Profile::MLX5, 1);
    let id = Id::new();
    id.resolve("127.0.0.3:1".parse().unwrap());
    assert!(rig.expect(id, RDMA_CM_EVENT_ADDR_ERROR).status < 0);
    for localhost in ["127.0.0.1:1", "[::1]:1"] {
        let id = Id::new();
        id.resolve(localhost.parse().unwrap());
        rig.expect(id, RDMA_CM_EVENT_ADDR_RESOLVED);
        assert_eq!((rdma_resolve_route(id.0, 1), errno()), (-1, libc::ENODEV));
    }
}

#[test]
fn wildcard_listeners_connect_with_addresses_and_padded_data() {
    let rig = Rig::new(Profile::MLX5, 1);
    let padded = |data: &[u8], len: usize| [data, &vec![0; len - data.len()]].concat();
    for wildcard in ["0.0.0.0:0", "[::]:0"] {
        let listener = Id::new();
        assert_eq!((listener.bind(wildcard.parse().unwrap()), rdma_listen(listener.0, 8)), (0, 0));
        let address = SocketAddr::from((DEVICE_IP, listener.source().port()));
        let a = rig.client(address.port(), Sizes::default());
        a.id.connect(b"hello", 1);
        let Event { id, data, .. } = rig.expect(listener, RDMA_CM_EVENT_CONNECT_REQUEST);
        assert_eq!(data, padded(b"hello", 56));
        assert_eq!((id.source(), id.destination()), (address, a.id.source()));
        End::new(id, a.pd, Sizes::default()).id.accept(b"welcome", 1);
        assert_eq!(rig.expect(a.id, RDMA_CM_EVENT_ESTABLISHED).data, padded(b"welcome", 196));
    }
}

#[test]
fn rejections_give_their_reason() {
    let refused = -libc::ECONNREFUSED;
    for (profile, absent, unwilling) in [(Profile::MLX5, 8, 28), (Profile::IWARP, refused, refused)]
    {
        let rig = Rig::new(profile, 1);
        let lone = rig.client(1, Sizes::default());
        lone.id.connect(&[], 1);
        assert_eq!(rig.expect(lone.id, RDMA_CM_EVENT_REJECTED).status, absent);

        let (a, b) = rig.requested(Sizes::default());
        a.receive(&[a.sge(0, 8)]);
        b.id.reject(b"no");
        b.close();
        let event = rig.expect(a.id, RDMA_CM_EVENT_REJECTED);
        assert_eq!((event.status, &event.data[..2]), (unwilling, &b"no"[..]));
        assert_eq!(rig.statuses(&a), [IBV_WC_WR_FLUSH_ERR]);
    }
}

#[test]
fn unfetched_requests_fill_the_backlog_and_follow_their_listener() {
    let rig = Rig::new(Profile::MLX5, 1);
    let listener = Id::new();
    rdma_listen(listener.0, 1);
    let clients = [(); 2].map(|()| rig.client(listener.source().port(), Sizes::default()));
    clients.iter().for_each(|client| assert_eq!(client.id.connect(&[], 1), 0));
    rig.expect(clients[1].id, RDMA_CM_EVENT_REJECTED);
    rig.device().settle();

    let old_fd = listener.fd();
    rdma_migrate_id(listener.0, new_channel());
    assert!(!readable(old_fd, 0) && readable(listener.fd(), 0));
    let new_fd = listener.fd();
    rdma_destroy_id(listener.0);
    assert!(!readable(new_fd, 0));
    rig.expect(clients[0].id, RDMA_CM_EVENT_REJECTED);
}

#[test]
fn either_side_may_leave_during_the_handshake() {
    let rig = Rig::new(Profile::MLX5, 1);
    let (a, b) = rig.requested(Sizes::default());
    a.close();
    assert_eq!((b.id.accept(&[], 1), errno()), (-1, libc::EINVAL));
    rig.expect(b.id, RDMA_CM_EVENT_REJECTED);

    let (a, b) = rig.requested(Sizes::default());
    b.id.accept(&[], 1);
    b.close();
    rig.expect(a.id, RDMA_CM_EVENT_ESTABLISHED);
    rig.expect(a.id, RDMA_CM_EVENT_DISCONNECTED);
}

#[test]
fn a_servers_first_message_waits_for_the_client() {
    let rig = Rig::new(Profile::MLX5, 1);
    let (a, b) = rig.requested(Sizes::default());
    a.receive(&[a.sge(0, 8)]);
    b.id.accept(&[], 1);
    b.post(&[Work::send(b.sge(0, 8))]);
    assert_eq!(rig.statuses(&a), []);
    rig.expect(a.id, RDMA_CM_EVENT_ESTABLISHED);
    assert_eq!(rig.statuses(&a), [IBV_WC_SUCCESS]);
}

#[test]
fn disconnecting_flushes_only_the_caller() {
    let rig = Rig::new(Profile::MLX5, 1);
    let (a, b) = rig.pair();
    a.receive(&[a.sge(0, 8)]);
    b.receive(&[b.sge(0, 8)]);
    assert_eq!(rdma_disconnect(a.id.0), 0);
    rig.expect(b.id, RDMA_CM_EVENT_DISCONNECTED);
    assert_eq!((rig.statuses(&a), rig.statuses(&b)), (vec![IBV_WC_WR_FLUSH_ERR], vec![]));
    assert_eq!(rdma_disconnect(b.id.0), 0);
    rig.expect(a.id, RDMA_CM_EVENT_DISCONNECTED);
    rig.expect(a.id, RDMA_CM_EVENT_TIMEWAIT_EXIT);
}

#[test]
fn iwarp_flushes_only_on_request_and_without_an_event() {
    let rig = Rig::new(Profile::IWARP, 1);
    let (a, b) = rig.pair();
    a.receive(&[a.sge(0, 8)]);
    rdma_disconnect(a.id.0);
    rig.expect(a.id, RDMA_CM_EVENT_DISCONNECTED);
    rig.expect(b.id, RDMA_CM_EVENT_DISCONNECTED);
    a.arm();
    assert_eq!(rig.statuses(&a), []);
    a.set_error();
    assert_eq!(rig.statuses(&a), [IBV_WC_WR_FLUSH_ERR]);
    assert_eq!((a.fetch_event(), a.id.try_fetch()), (Err(libc::EAGAIN), Err(libc::EAGAIN)));
}
