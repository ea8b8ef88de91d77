//! What the verbs order stays ordered, and what they leave open really varies.

use coverb_device_model::ffi::*;
use coverb_device_model::sys::*;
use coverb_device_model::{Pace, Profile};

use crate::end::{End, Region, Sizes, Work, write};
use crate::rig::{Rig, counts, read};

/// Runs `trial` under 64 seeds, and gives each result.
fn trials<T>(trial: impl Fn(&Rig, End, End) -> T) -> Vec<T> {
    let run = |seed| {
        let rig = Rig::new(Profile::MLX5, seed);
        let (a, b) = rig.pair();
        trial(&rig, a, b)
    };
    (0..64).map(run).collect()
}

fn always(trial: impl Fn(&Rig, End, End) -> bool) {
    assert!(!trials(trial).contains(&false));
}

fn sometimes(trial: impl Fn(&Rig, End, End) -> bool) {
    let results = trials(trial);
    assert!(results.contains(&true) && results.contains(&false), "{results:?}");
}

#[test]
fn a_write_takes_its_data_after_the_post_unless_inline() {
    for (flags, expected) in [(0, [2; 8]), (IBV_SEND_INLINE, [1; 8])] {
        always(|rig, a, b| {
            a.memory.store(0, &[1; 8]);
            a.post(&[write(&a, &b).flags(flags)]);
            a.memory.store(0, &[2; 8]);
            rig.device().settle();
            b.memory.load(0, 8) == expected
        });
    }
}

#[test]
fn later_requests_overtake_a_read_unless_fenced() {
    for (flags, expected) in [(0, [1; 8]), (IBV_SEND_FENCE, [0; 8])] {
        for opcode in [IBV_WR_RDMA_WRITE, IBV_WR_SEND, IBV_WR_ATOMIC_FETCH_AND_ADD] {
            always(|rig, a, b| {
                a.memory.store(0, &[1; 8]);
                b.receive(&[b.sge(0, 8)]);
                let later = match opcode {
                    IBV_WR_ATOMIC_FETCH_AND_ADD => {
                        Work::atomic(opcode, a.sge(0, 8), b.sge(0, 8), [u64::MAX / 255, 0])
                    }
                    _ => Work::rdma(opcode, a.sge(0, 8), b.sge(0, 8)),
                };
                let read = Work::rdma(IBV_WR_RDMA_READ, a.sge(64, 8), b.sge(0, 8));
                a.post(&[read, later.flags(flags | IBV_SEND_SIGNALED)]);
                rig.device().settle();
                a.poll().iter().map(|wc| wc.wr_id).eq([0, 1]) && a.memory.load(64, 8) == expected
            });
        }
    }
}

#[test]
fn reads_beyond_the_depth_wait_and_see_earlier_writes() {
    always(|rig, a, b| {
        a.memory.store(0, &[7; 8]);
        let read = |at| Work::rdma(IBV_WR_RDMA_READ, a.sge(at, 8), b.sge(0, 8));
        a.post(&[write(&a, &b), read(8), read(16), read(24)]);
        rig.statuses(&a) == [IBV_WC_SUCCESS; 4] && a.memory.load(8, 24) == [7; 24]
    });
}

#[test]
fn the_last_byte_can_land_before_the_first() {
    sometimes(|rig, a, b| {
        a.memory.store(0, &[1; 256]);
        a.post(&[Work::rdma(IBV_WR_RDMA_WRITE, a.sge(0, 256), b.sge(0, 256))]);
        while b.memory.load(255, 1) == [0] {
            assert!(rig.device().step());
        }
        b.memory.load(0, 1) == [0]
    });
}

#[test]
fn a_receive_completion_follows_all_earlier_data() {
    always(|rig, a, b| {
        let data: Vec<u8> = (0..=254).cycle().take(1000).collect();
        a.memory.store(0, &data);
        b.receive(&[b.sge(2000, 1000)]);
        let gathered = Work::new(IBV_WR_SEND, &[a.sge(0, 333), a.sge(333, 667)]);
        a.post(&[Work::rdma(IBV_WR_RDMA_WRITE, a.sge(0, 1000), b.sge(0, 1000)), gathered]);
        while b.poll().is_empty() {
            assert!(rig.device().step());
        }
        b.memory.load(0, 1000) == data && b.memory.load(2000, 1000) == data
    });
}

#[test]
fn a_reply_can_precede_the_send_completion() {
    sometimes(|rig, a, b| {
        a.receive(&[a.sge(64, 8)]);
        b.receive(&[b.sge(64, 8)]);
        a.post(&[Work::send(a.sge(0, 8))]);
        while b.poll().is_empty() {
            assert!(rig.device().step());
        }
        b.post(&[Work::send(b.sge(0, 8))]);
        rig.device().settle();
        a.poll()[0].opcode == IBV_WC_RECV
    });
}

#[test]
fn data_can_precede_established() {
    sometimes(|rig, _, _| {
        let (a, b) = rig.requested(Sizes::default());
        b.receive(&[b.sge(0, 8)]);
        b.id.accept(&[], 1);
        rig.expect(a.id, RDMA_CM_EVENT_ESTABLISHED);
        a.post(&[Work::send(a.sge(0, 8))]);
        rig.expect(b.id, RDMA_CM_EVENT_ESTABLISHED);
        !b.poll().is_empty()
    });
}

#[test]
fn undefined_completion_fields_hold_garbage() {
    always(|rig, a, b| {
        a.post(&[write(&a, &b)]);
        rig.device().settle();
        ![0, 8].contains(&a.poll()[0].byte_len)
    });
    sometimes(|rig, a, _| {
        a.receive(&[a.sge(0, 8)]);
        a.set_error();
        rig.device().settle();
        let wc = a.poll()[0];
        assert_eq!((wc.status, wc.wr_id), (IBV_WC_WR_FLUSH_ERR, u64::MAX));
        assert_eq!(wc.qp_num, read(a.qp).qp_num);
        wc.opcode == IBV_WC_RECV
    });
}

#[test]
fn events_without_an_entry_occur() {
    sometimes(|rig, a, _| {
        a.arm();
        rig.device().settle();
        assert!(a.poll().is_empty());
        a.fetch_event().is_ok()
    });
}

#[test]
fn a_seed_fixes_the_whole_run() {
    let run = |rig: &Rig, a: End, b: End| {
        a.post(&vec![Work::rdma(IBV_WR_RDMA_WRITE, a.sge(0, 999), b.sge(0, 999)); 3]);
        let steps = std::iter::from_fn(|| rig.device().step().then_some(())).count();
        (steps, a.poll()[2].byte_len)
    };
    assert_eq!(trials(run), trials(run));
}

#[test]
fn numbers_and_key_indexes_are_reused() {
    let rig = Rig::new(Profile::MLX5, 1);
    let (a, b) = rig.pair();
    ibv_dereg_mr(b.memory.mr);
    let key = Region::new(b.pd, 8, 0).key;
    assert!(key != b.memory.key && key >> 8 == b.memory.key >> 8);
    let number = read(a.qp).qp_num;
    a.close();
    assert_eq!(read(rig.pair().0.qp).qp_num, number);
}

#[test]
fn unpolled_completions_outlive_their_queue_pair_by_profile() {
    for (profile, left) in [(Profile::MLX5, 0), (Profile::ERDMA, 1)] {
        let rig = Rig::new(profile, 1);
        let (a, b) = rig.pair();
        a.post(&[write(&a, &b)]);
        rig.device().settle();
        a.destroy_qp();
        assert_eq!(a.poll().len(), left);
    }
}

#[test]
fn the_instant_pace_finishes_inside_the_post_and_is_counted() {
    let rig = Rig::paced(Profile::MLX5, Pace::Instant, 0);
    let (a, b) = rig.pair();
    b.receive(&[b.sge(0, 8)]);
    a.post(&[write(&a, &b).flags(0), write(&a, &b), Work::send(a.sge(0, 8))]);
    a.alloc_window();
    assert_eq!(counts(), [3, 1, 2, 1, 1, 2, 2, 1]);
    assert!(!rig.device().step());
    a.close();
    b.close();
    assert_eq!(counts()[5..7], [0, 0]);
}

#[test]
fn on_iwarp_a_write_can_complete_before_it_lands_and_before_an_earlier_read() {
    let run = |seed| {
        let rig = Rig::new(Profile::IWARP, seed);
        let (a, b) = rig.pair();
        a.memory.store(0, &[1; 8]);
        b.memory.store(64, &[2; 8]);
        a.post(&[Work::rdma(IBV_WR_RDMA_READ, a.sge(64, 8), b.sge(64, 8)), write(&a, &b)]);
        while !a.poll().iter().any(|wc| wc.opcode == IBV_WC_RDMA_WRITE) {
            assert!(rig.device().step());
        }
        [b.memory.load(0, 8) != [1; 8], a.memory.load(64, 8) != [2; 8]]
    };
    assert!((0..64).map(run).any(|early| early == [true; 2]));
}
