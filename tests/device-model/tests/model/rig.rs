//! A device and the steps of connecting on it. Objects go when the device does, and memory is
//! leaked so that it outlives the device.

use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr};
use std::process::{Command, Output};
use std::ptr::null_mut;

use coverb_device_model::ffi::*;
use coverb_device_model::sys::*;
use coverb_device_model::{Config, DEVICE_IP, Pace, Profile, Rule, Sandbox};

use crate::end::{End, Sizes};

pub const PATIENCE_MS: c_int = 20_000;

/// Runs the calling test again in a child process, whose process-wide device has this profile and
/// the seed 77. In the child, this runs `body` and gives nothing.
pub fn in_child(profile: &str, body: impl FnOnce()) -> Option<Output> {
    const CHILD: &str = "COVERB_MODEL_TEST_CHILD";
    if std::env::var_os(CHILD).is_some() {
        body();
        return None;
    }
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap()])
        .envs([(CHILD, "1"), ("COVERB_MODEL_PROFILE", profile), ("COVERB_MODEL_SEED", "77")])
        .env_remove("COVERB_MODEL_PACE")
        .output();
    Some(output.unwrap())
}

pub fn errno() -> c_int {
    std::io::Error::last_os_error().raw_os_error().unwrap()
}

pub fn readable(fd: c_int, timeout_ms: c_int) -> bool {
    let mut entry = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    // SAFETY: the pointer is to one live entry.
    unsafe { libc::poll(&mut entry, 1, timeout_ms) == 1 }
}

pub fn set_nonblocking(fd: c_int) {
    // SAFETY: the call takes no pointers.
    assert_eq!(unsafe { libc::fcntl(fd, libc::F_SETFL, libc::O_NONBLOCK) }, 0);
}

/// Copies a C struct that the model handed out.
pub fn read<T>(object: *mut T) -> T {
    assert!(!object.is_null(), "errno {}", errno());
    // SAFETY: the tests pass only live objects, which are plain data.
    unsafe { object.read() }
}

pub fn counts() -> [u64; 8] {
    let mut counts = [0; 8];
    // SAFETY: the array is live.
    unsafe { coverb_model_counts(&mut counts) };
    counts
}

/// A `sockaddr_in` or a `sockaddr_in6`, as aligned bytes.
#[repr(align(8))]
struct RawAddress([u8; 28]);

impl RawAddress {
    fn new(addr: SocketAddr) -> Self {
        let mut bytes = [0; 28];
        let family = if addr.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
        bytes[..2].copy_from_slice(&(family as u16).to_ne_bytes());
        bytes[2..4].copy_from_slice(&addr.port().to_be_bytes());
        match addr.ip() {
            IpAddr::V4(ip) => bytes[4..8].copy_from_slice(&ip.octets()),
            IpAddr::V6(ip) => bytes[8..24].copy_from_slice(&ip.octets()),
        }
        Self(bytes)
    }

    fn decode(bytes: &[u8; 128]) -> SocketAddr {
        let port = u16::from_be_bytes([bytes[2], bytes[3]]);
        match c_int::from(u16::from_ne_bytes([bytes[0], bytes[1]])) {
            libc::AF_INET => (<[u8; 4]>::try_from(&bytes[4..8]).unwrap(), port).into(),
            _ => (<[u8; 16]>::try_from(&bytes[8..24]).unwrap(), port).into(),
        }
    }
}

pub fn new_channel() -> *mut rdma_event_channel {
    let channel = rdma_create_event_channel();
    set_nonblocking(read(channel).fd);
    channel
}

#[derive(Clone, Copy)]
pub struct Id(pub *mut rdma_cm_id);

impl Id {
    pub fn new() -> Self {
        let mut id = null_mut();
        // SAFETY: `id` is live.
        assert_eq!(unsafe { rdma_create_id(new_channel(), &mut id, null_mut(), RDMA_PS_TCP) }, 0);
        Self(id)
    }

    pub fn fd(self) -> c_int {
        read(read(self.0).channel).fd
    }

    pub fn source(self) -> SocketAddr {
        RawAddress::decode(&read(self.0).route.addr.__bindgen_anon_1.bindgen_union_field.0)
    }

    pub fn destination(self) -> SocketAddr {
        RawAddress::decode(&read(self.0).route.addr.__bindgen_anon_2.bindgen_union_field.0)
    }

    pub fn bind(self, addr: SocketAddr) -> c_int {
        // SAFETY: the address lives through the call.
        unsafe { rdma_bind_addr(self.0, RawAddress::new(addr).0.as_mut_ptr().cast()) }
    }

    pub fn resolve(self, addr: SocketAddr) {
        let mut addr = RawAddress::new(addr);
        // SAFETY: the address lives through the call.
        let status =
            unsafe { rdma_resolve_addr(self.0, null_mut(), addr.0.as_mut_ptr().cast(), 1) };
        assert_eq!(status, 0);
    }

    pub fn connect(self, data: &[u8], depth: u8) -> c_int {
        // SAFETY: the parameters and their data live through the call.
        unsafe { rdma_connect(self.0, &mut param(data, depth)) }
    }

    pub fn accept(self, data: &[u8], depth: u8) -> c_int {
        // SAFETY: the parameters and their data live through the call.
        unsafe { rdma_accept(self.0, &mut param(data, depth)) }
    }

    pub fn reject(self, data: &[u8]) -> c_int {
        // SAFETY: the data lives through the call.
        unsafe { rdma_reject(self.0, data.as_ptr().cast(), data.len() as u8) }
    }

    /// Fetches an event without acknowledging it.
    pub fn try_fetch(self) -> Result<*mut rdma_cm_event, c_int> {
        let mut event = null_mut();
        // SAFETY: `event` is live.
        match unsafe { rdma_get_cm_event(read(self.0).channel, &mut event) } {
            0 => Ok(event),
            _ => Err(errno()),
        }
    }
}

fn param(data: &[u8], depth: u8) -> rdma_conn_param {
    rdma_conn_param {
        private_data: data.as_ptr().cast(),
        private_data_len: data.len() as u8,
        responder_resources: depth,
        initiator_depth: depth,
        ..Default::default()
    }
}

pub struct Event {
    pub id: Id,
    pub status: c_int,
    pub data: Vec<u8>,
}

pub struct Rig {
    sandbox: Option<Sandbox>,
    pace: Pace,
}

impl Rig {
    pub fn new(profile: Profile, seed: u64) -> Self {
        Self::paced(profile, Pace::Manual, seed)
    }

    pub fn paced(profile: Profile, pace: Pace, seed: u64) -> Self {
        Self { sandbox: Some(Sandbox::new(Config { profile, pace, seed })), pace }
    }

    /// The device that all threads share, on which a violation aborts.
    pub fn process_wide() -> Self {
        Self { sandbox: None, pace: Pace::Delayed }
    }

    pub fn device(&self) -> &Sandbox {
        self.sandbox.as_ref().unwrap()
    }

    /// Runs the device no further than it takes to make `fd` readable.
    pub fn wait(&self, fd: c_int) {
        while self.pace == Pace::Manual && !readable(fd, 0) {
            assert!(self.device().step(), "the device went idle");
        }
        assert!(readable(fd, if self.pace == Pace::Delayed { PATIENCE_MS } else { 0 }));
    }

    #[track_caller]
    pub fn expect(&self, id: Id, kind: rdma_cm_event_type) -> Event {
        self.wait(id.fd());
        let raw = id.try_fetch().unwrap();
        let event = read(raw);
        assert_eq!(event.event, kind);
        // SAFETY: a connection's events use this member.
        let conn = unsafe { event.param.conn };
        let byte = |i| read(conn.private_data.cast::<u8>().cast_mut().wrapping_add(i));
        let data = (0..conn.private_data_len.into()).map(byte).collect();
        assert_eq!(rdma_ack_cm_event(raw), 0);
        Event { id: Id(event.id), status: event.status, data }
    }

    pub fn listener(&self) -> Id {
        let id = Id::new();
        assert_eq!(id.bind((DEVICE_IP, 0).into()), 0);
        assert_eq!(rdma_listen(id.0, 0), 0);
        id
    }

    /// A client that is ready to connect.
    pub fn client(&self, port: u16, sizes: Sizes) -> End {
        let id = Id::new();
        id.resolve((DEVICE_IP, port).into());
        self.expect(id, RDMA_CM_EVENT_ADDR_RESOLVED);
        assert_eq!(rdma_resolve_route(id.0, 1), 0);
        self.expect(id, RDMA_CM_EVENT_ROUTE_RESOLVED);
        End::new(id, ibv_alloc_pd(read(id.0).verbs), sizes)
    }

    /// A client, and a server in the same protection domain that has yet to answer it.
    pub fn requested(&self, sizes: Sizes) -> (End, End) {
        let listener = self.listener();
        let client = self.client(listener.source().port(), sizes);
        assert_eq!(client.id.connect(&[], sizes.read_depth), 0);
        let id = self.expect(listener, RDMA_CM_EVENT_CONNECT_REQUEST).id;
        assert_eq!(rdma_migrate_id(id.0, new_channel()), 0);
        let server = End::new(id, client.pd, sizes);
        (client, server)
    }

    pub fn pair_of(&self, sizes: Sizes) -> (End, End) {
        let (client, server) = self.requested(sizes);
        assert_eq!(server.id.accept(&[], sizes.read_depth), 0);
        self.expect(client.id, RDMA_CM_EVENT_ESTABLISHED);
        self.expect(server.id, RDMA_CM_EVENT_ESTABLISHED);
        (client, server)
    }

    pub fn pair(&self) -> (End, End) {
        self.pair_of(Sizes::default())
    }

    /// Lets the device finish, and gives the status of each completion on `end`.
    pub fn statuses(&self, end: &End) -> Vec<ibv_wc_status> {
        self.device().settle();
        end.poll().iter().map(|wc| wc.status).collect()
    }

    /// Checks that nothing has broken a rule so far, and that `act` breaks just this one.
    #[track_caller]
    pub fn breaks<T>(&self, rule: Rule, act: impl FnOnce() -> T) {
        assert_eq!(self.device().take_violations(), []);
        act();
        assert_eq!(self.device().take_violations(), [rule]);
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if let Some(sandbox) = self.sandbox.as_ref().filter(|_| !std::thread::panicking()) {
            assert_eq!(sandbox.take_violations(), []);
        }
    }
}
