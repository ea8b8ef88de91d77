//! One-sided operations work within their grant. Outside it they fail as on hardware.

use coverb_device_model::Profile;
use coverb_device_model::ffi::*;
use coverb_device_model::sys::*;

use crate::end::{ALL_RIGHTS, End, MEMORY_BYTES, Region, Work, write};
use crate::rig::{Rig, read};

/// Checks that `access` fails between a good request and a flushed one, and ends both sides.
#[track_caller]
fn assert_refused(rig: &Rig, a: &End, b: &End, access: Work) {
    rig.statuses(b);
    b.receive(&[b.sge(0, 8)]);
    let before = Work::rdma(IBV_WR_RDMA_READ, a.sge(512, 8), b.sge(0, 8));
    a.post(&[before, access.flags(0), write(a, b).flags(0)]);
    assert_eq!(rig.statuses(a), [IBV_WC_SUCCESS, IBV_WC_REM_ACCESS_ERR, IBV_WC_WR_FLUSH_ERR]);
    assert_eq!(rig.statuses(b), [IBV_WC_WR_FLUSH_ERR]);
}

fn write_to(a: &End, remote: ibv_sge) -> Work {
    Work::rdma(IBV_WR_RDMA_WRITE, a.sge(0, remote.length as usize), remote)
}

#[test]
fn bad_keys_bounds_rights_and_domains_are_refused() {
    let targets: [fn(&End) -> ibv_sge; 5] = [
        |b| ibv_sge { lkey: b.memory.key + 1, ..b.sge(0, 8) },
        |b| b.sge(MEMORY_BYTES - 7, 8),
        |b| ibv_sge { addr: u64::MAX - 3, ..b.sge(0, 8) },
        |b| Region::new(b.pd, 8, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ).sge(0, 8),
        |b| Region::new(ibv_alloc_pd(read(b.pd).context), 8, ALL_RIGHTS).sge(0, 8),
    ];
    let rig = Rig::new(Profile::MLX5, 1);
    for target in targets {
        let (a, b) = rig.pair();
        assert_refused(&rig, &a, &b, write_to(&a, target(&b)));
    }
}

#[test]
fn a_window_serves_only_its_own_bounds() {
    let rig = Rig::new(Profile::MLX5, 1);
    let (a, b) = rig.pair();
    let (_, span) = b.open_window();
    rig.device().settle();
    a.memory.store(0, &[5; 65]);
    a.post(&[write_to(&a, span)]);
    assert_eq!(rig.statuses(&a), [IBV_WC_SUCCESS]);
    assert_refused(&rig, &a, &b, write_to(&a, ibv_sge { length: 65, ..span }));
    assert_eq!(b.memory.load(127, 2), [5, 0]);
}

#[test]
fn a_window_serves_only_its_own_rights_and_only_until_revoked() {
    let rig = Rig::new(Profile::MLX5, 1);
    for case in ["read", "invalidated", "freed"] {
        let (a, b) = rig.pair();
        let (mw, span) = b.open_window();
        rig.device().settle();
        let mut access = write_to(&a, span);
        match case {
            "read" => access = Work::rdma(IBV_WR_RDMA_READ, a.sge(0, 64), span),
            "invalidated" => assert_eq!(b.post(&[Work::invalidate(span.lkey)]), 0),
            _ => assert_eq!(b.dealloc_window(mw), 0),
        }
        assert_refused(&rig, &a, &b, access);
    }
}

#[test]
fn a_window_serves_only_the_queue_pair_that_bound_it() {
    let rig = Rig::new(Profile::MLX5, 1);
    let (a, b) = rig.pair();
    let (_, span) = b.open_window();
    assert_eq!(rig.statuses(&b), [IBV_WC_SUCCESS]);
    // The other end is in the same domain, so a region's key would work there.
    assert_refused(&rig, &b, &a, write_to(&b, span));
}

#[test]
fn a_key_revoked_after_an_unfenced_message_fails_the_read() {
    let rig = Rig::new(Profile::MLX5, 1);
    let (a, b) = rig.pair();
    let lent = Region::new(b.pd, 8, IBV_ACCESS_REMOTE_READ);
    b.receive(&[b.sge(0, 8)]);
    a.post(&[Work::rdma(IBV_WR_RDMA_READ, a.sge(8, 8), lent.sge(0, 8)), Work::send(a.sge(0, 8))]);
    while b.poll().is_empty() {
        assert!(rig.device().step());
    }
    ibv_dereg_mr(lent.mr);
    assert_eq!(rig.statuses(&a), [IBV_WC_REM_ACCESS_ERR, IBV_WC_WR_FLUSH_ERR]);
}

#[test]
fn an_empty_write_needs_a_key_by_profile() {
    for (profile, status) in
        [(Profile::MLX5, IBV_WC_SUCCESS), (Profile::ERDMA, IBV_WC_REM_ACCESS_ERR)]
    {
        let rig = Rig::new(profile, 1);
        let (a, _) = rig.pair();
        a.post(&[Work::new(IBV_WR_RDMA_WRITE, &[])]);
        assert_eq!(rig.statuses(&a), [status]);
    }
}

#[test]
fn atomics_return_the_old_word() {
    let rig = Rig::new(Profile::MLX5, 1);
    let (a, b) = rig.pair();
    let atomic = |opcode, at, args| Work::atomic(opcode, a.sge(at, 8), b.sge(0, 8), args);
    a.post(&[
        atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, 0, [0x0102, 0]),
        atomic(IBV_WR_ATOMIC_CMP_AND_SWP, 8, [1, 7]),
        atomic(IBV_WR_ATOMIC_CMP_AND_SWP, 16, [0x0102, 9]),
    ]);
    assert_eq!(rig.statuses(&a), [IBV_WC_SUCCESS; 3]);
    assert_eq!(a.memory.load(0, 24), [0u64, 0x0102, 0x0102].map(u64::to_ne_bytes).concat());
    assert_eq!(b.memory.load(0, 8), 9u64.to_ne_bytes());
}

#[test]
fn an_immediate_uses_a_receive_but_not_its_buffer() {
    let rig = Rig::new(Profile::ERDMA, 1);
    let (a, b) = rig.pair();
    a.memory.store(0, &[1; 100]);
    b.receive(&[b.sge(512, 8)]);
    a.post(&[Work::rdma(IBV_WR_RDMA_WRITE_WITH_IMM, a.sge(0, 100), b.sge(0, 100)).imm(42)]);
    rig.device().settle();
    let wc = b.poll()[0];
    assert_eq!((wc.opcode, wc.byte_len), (IBV_WC_RECV_RDMA_WITH_IMM, 100));
    assert_ne!(wc.wc_flags & IBV_WC_WITH_IMM, 0);
    // SAFETY: the flag selects this member.
    assert_eq!(unsafe { wc.__bindgen_anon_1.imm_data }, 42);
    assert_eq!((b.memory.load(0, 100), b.memory.load(512, 8)), (vec![1; 100], vec![0; 8]));
}

#[test]
fn requests_to_a_dead_peer_time_out() {
    let rig = Rig::new(Profile::MLX5, 1);
    for kill in [End::set_error, End::destroy_qp] {
        let (a, b) = rig.pair();
        a.post(&[write(&a, &b), write(&a, &b)]);
        kill(&b);
        assert_eq!(rig.statuses(&a), [IBV_WC_RETRY_EXC_ERR, IBV_WC_WR_FLUSH_ERR]);
        assert_eq!(a.id.try_fetch(), Err(libc::EAGAIN));
    }
}

#[test]
fn on_iwarp_a_refused_write_can_complete_but_a_read_behind_it_cannot() {
    let run = |seed| {
        let rig = Rig::new(Profile::IWARP, seed);
        let (a, b) = rig.pair();
        let nowhere = ibv_sge { lkey: b.memory.key + 1, ..b.sge(0, 8) };
        a.post(&[write_to(&a, nowhere), Work::rdma(IBV_WR_RDMA_READ, a.sge(8, 8), b.sge(0, 8))]);
        let statuses = rig.statuses(&a);
        assert_eq!(statuses[1], IBV_WC_WR_FLUSH_ERR);
        statuses[0]
    };
    assert!((0..64).map(run).any(|status| status == IBV_WC_SUCCESS));
}
