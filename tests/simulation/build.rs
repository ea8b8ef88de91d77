//! Gives statics the same addresses in every run, for the reason that `src/heap.rs` gives.

fn main() {
    println!("cargo::rustc-link-arg=-no-pie");
    println!("cargo::rerun-if-changed=build.rs");
}
