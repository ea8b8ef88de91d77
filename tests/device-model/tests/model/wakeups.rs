//! Descriptors say exactly when there is an event, and work moves whether or not anyone polls.

use std::time::{Duration, Instant};

use coverb_device_model::ffi::*;
use coverb_device_model::sys::*;
use coverb_device_model::{Pace, Profile};

use crate::end::{ALL_RIGHTS, End, Region, Sizes, Work, write};
use crate::rig::{PATIENCE_MS, Rig, counts, in_child, readable};

#[test]
fn arming_fires_once_and_for_new_entries_only() {
    let rig = Rig::paced(Profile::MLX5, Pace::Instant, 0);
    let (a, b) = rig.pair();
    a.post(&[write(&a, &b)]);
    a.arm();
    assert!(!readable(a.fd(), 0));
    a.post(&[write(&a, &b), write(&a, &b)]);
    assert!(readable(a.fd(), 0));
    assert_eq!((a.fetch_event(), a.fetch_event()), (Ok(()), Err(libc::EAGAIN)));
    assert!(!readable(a.fd(), 0));
}

fn sleep_for_completion(rig: &Rig, end: &End) -> ibv_wc {
    loop {
        end.arm();
        if let [wc] = end.poll()[..] {
            return wc;
        }
        rig.wait(end.fd());
        while end.fetch_event().is_ok() {
            ibv_ack_cq_events(end.cq, 1);
        }
    }
}

fn spin_for_completion(_: &Rig, end: &End) -> ibv_wc {
    let deadline = Instant::now() + Duration::from_millis(PATIENCE_MS as u64);
    loop {
        if let [wc] = end.poll()[..] {
            return wc;
        }
        assert!(Instant::now() < deadline);
    }
}

fn exchange(messages: u64, wait: fn(&Rig, &End) -> ibv_wc) {
    let rig = Rig::paced(Profile::MLX5, Pace::Delayed, 1);
    let (a, b) = rig.pair();
    for number in 0..messages {
        a.memory.store(0, &number.to_le_bytes());
        b.receive(&[b.sge(0, 8)]);
        a.post(&[Work::send(a.sge(0, 8))]);
        assert_eq!(wait(&rig, &b).byte_len, 8);
        assert_eq!(b.memory.load(0, 8), number.to_le_bytes());
        assert_eq!(wait(&rig, &a).status, IBV_WC_SUCCESS);
    }
}

#[test]
fn messages_move_while_the_program_sleeps() {
    exchange(5_000, sleep_for_completion);
}

#[test]
fn messages_move_while_the_program_spins() {
    exchange(200_000, spin_for_completion);
}

#[test]
fn large_transfers_arrive_whole() {
    const LEN: usize = (16 << 20) + 5;
    let rig = Rig::paced(Profile::MLX5, Pace::Delayed, 1);
    let (a, _) = rig.pair();
    let [source, far, back] = [(); 3].map(|()| Region::new(a.pd, LEN, ALL_RIGHTS));
    let mut data = vec![0; LEN];
    for round in 0..16 {
        fastrand::Rng::with_seed(round).fill(&mut data);
        source.store(0, &data);
        a.post(&[
            Work::rdma(IBV_WR_RDMA_WRITE, source.sge(0, LEN), far.sge(0, LEN)).flags(0),
            Work::rdma(IBV_WR_RDMA_READ, back.sge(0, LEN), far.sge(0, LEN)),
        ]);
        assert_eq!(sleep_for_completion(&rig, &a).byte_len as usize, LEN);
        assert!(back.load(0, LEN) == data);
    }
}

/// Answers each number with the next, then disconnects. The end's first receive is already posted.
fn count_up(end: End, mut number: u64) {
    let rig = Rig::process_wide();
    for _ in 0..2_000 {
        if number > 0 {
            assert_eq!(sleep_for_completion(&rig, &end).opcode, IBV_WC_RECV);
            assert_eq!(end.memory.load(0, 8), (number - 1).to_le_bytes());
            end.receive(&[end.sge(0, 8)]);
        }
        end.memory.store(8, &number.to_le_bytes());
        end.post(&[Work::send(end.sge(8, 8)).flags(IBV_SEND_INLINE)]);
        number += 2;
    }
    if number.is_multiple_of(2) {
        sleep_for_completion(&rig, &end);
        rdma_disconnect(end.id.0);
    } else {
        rig.expect(end.id, RDMA_CM_EVENT_DISCONNECTED);
    }
    end.close();
}

#[test]
fn many_threads_share_the_process_wide_device() {
    let body = || {
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    let sizes = Sizes { queue_depth: 2048, cq_entries: 4096, read_depth: 1 };
                    let (a, b) = Rig::process_wide().pair_of(sizes);
                    a.receive(&[a.sge(0, 8)]);
                    b.receive(&[b.sge(0, 8)]);
                    scope.spawn(move || count_up(b, 1));
                    count_up(a, 0);
                });
            }
        });
        assert_eq!(counts()[4..], [32_000, 0, 0, 0]);
    };
    let Some(output) = in_child("mlx5", body) else { return };
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("1 passed"), "{output:?}");
}
