//! Checks the size, alignment and fields of every struct and union in coverb's checked-in verbs bindings
//! against `rdma-sys`, which is generated from this machine's headers and spells its unions by hand.

mod layout;
mod types;

#[rustfmt::skip]
#[allow(warnings, unsafe_code, clippy::all, clippy::undocumented_unsafe_blocks)]
#[path = "../../../../rpc-core/src/transport/verbs/sys.rs"]
mod sys;

use std::process::ExitCode;

const SOURCE: &str = include_str!("../../../../rpc-core/src/transport/verbs/sys.rs");

fn faults(pairs: &[layout::Pair]) -> Vec<String> {
    pairs
        .iter()
        .flat_map(layout::Pair::differences)
        .chain(layout::unchecked(SOURCE, pairs))
        .collect()
}

fn main() -> ExitCode {
    let pairs = types::pairs();
    let faults = faults(&pairs);
    if !faults.is_empty() {
        eprintln!("{}", faults.join("\n"));
        return ExitCode::FAILURE;
    }
    let fields: usize = pairs.iter().map(|pair| pair.fields.len()).sum();
    println!("{} types and {fields} fields agree with rdma-sys", pairs.len());
    ExitCode::SUCCESS
}

#[test]
fn bindings_agree_with_rdma_sys() {
    assert_eq!(faults(&types::pairs()), [""; 0]);
}
