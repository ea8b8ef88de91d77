#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| coverb_core::dispatch::fuzz("addresses", bytes));
