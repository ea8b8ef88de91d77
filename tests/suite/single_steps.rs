//! Copies that are interrupted after every instruction, so that no race depends on luck.
#![allow(unsafe_code)]

use crate::support::{Net, published};
use coverb::{Access, Memory};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

tests![word_is_stored_once_and_whole[Shm]];

const WORD: usize = 512;
static MEMORY: LazyLock<Memory> = LazyLock::new(|| Memory::alloc(4096).unwrap());
static WHOLE: AtomicU64 = AtomicU64::new(0);
static TORN: AtomicU64 = AtomicU64::new(0);

/// Takes what has been stored in the word, as the next holder of a lock would.
extern "C" fn take_word(_: libc::c_int) {
    let value = MEMORY.fetch_add(WORD, 0).unwrap();
    if value != 0 {
        MEMORY.compare_swap(WORD, value, 0).unwrap();
        if value == u64::MAX { &WHOLE } else { &TORN }.fetch_add(1, SeqCst);
    }
}

fn in_single_steps(body: impl FnOnce()) {
    // SAFETY: the trap flag only raises `SIGTRAP` on this thread, and the handler takes no lock.
    unsafe {
        libc::signal(libc::SIGTRAP, take_word as *const () as usize);
        std::arch::asm!("pushfq", "or qword ptr [rsp], 0x100", "popfq");
        body();
        std::arch::asm!("pushfq", "and qword ptr [rsp], ~0x100", "popfq");
    }
    take_word(0);
}

fn word_is_stored_once_and_whole(net: Net) {
    let (_server, conn, remote) =
        published(net, &MEMORY, Access::READ | Access::WRITE | Access::ATOMIC);
    for (before, after) in [(0, 0), (3, 0), (0, 5), (8, 19), (67, 300), (304, 3)] {
        let (at, bytes) = (WORD - before, vec![0xff; before + 8 + after]);
        in_single_steps(|| MEMORY.copy_in(at, &bytes).unwrap());
        let (from, mut write) = (conn.buffer_from(&bytes).unwrap(), None);
        in_single_steps(|| write = Some(conn.write(from, remote.at(at))));
        write.unwrap().wait().unwrap();
        take_word(0);
        let stores = (WHOLE.swap(0, SeqCst), TORN.swap(0, SeqCst));
        assert_eq!(stores, (2, 0), "{before} bytes before the word and {after} after it");
    }
}
