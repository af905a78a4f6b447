//! Mooncake's real `ascend` transport, the only one that vllm-ascend accepts, on the stand-in of cann.cpp.
//!
//! `scripts/test pool` runs these in a process of their own, without `MC_FORCE_TCP`.

use ascend_sfa::Error;
use ascend_sfa::pool::{MooncakeOptions, MooncakeStore};
use serde_json::json;

use crate::mooncake::round_trip;
use crate::scenario::{Scenario, bf16};
use crate::server::{start_lender, start_master, wheel};
use crate::values::expected_pieces;

#[allow(unsafe_code)]
fn set_device(device: i32) {
    // SAFETY: the library is our stand-in, which Mooncake keeps loaded, and this is its function's type.
    unsafe {
        let cann = libloading::Library::new(wheel().join("libascendcl.so")).unwrap();
        assert_eq!(cann.get::<extern "C" fn(i32) -> i32>("aclrtSetDevice").unwrap()(device), 0);
    }
}

#[test]
#[ignore = "needs Mooncake: scripts/test pool"]
fn we_read_what_a_worker_stores_over_it() {
    let (_master, address) = start_master(&[]);
    let worker = start_lender(&address, 64, "ascend", "default");
    let theirs = Scenario::new(bf16((2, 2, 4)), 50, 2);
    for (key, chunk) in theirs.keys() {
        assert_eq!(worker.ask(json!(["put", key, expected_pieces(&theirs, &key, chunk)])), 0);
    }
    let mut options = MooncakeOptions::new(&address).unwrap();
    options.protocol = "ascend".into();
    let refusal = MooncakeStore::connect(&options).err().unwrap();
    assert!(matches!(&refusal, Error::Unavailable(text) if text.contains("has no NPU")), "{refusal}");

    options.npu = Some(7);
    let refusal = MooncakeStore::connect(&options).err().unwrap();
    assert!(refusal.to_string().starts_with("aclrtSetDevice(7) failed"), "{refusal}");
    options.npu = Some(1);
    // The cluster's threads, which make the calls, have no device.
    assert_eq!(theirs.resume(&MooncakeStore::connect(&options).unwrap()).tokens, 48);

    options.npu = None;
    set_device(1);
    let store = MooncakeStore::connect(&options).unwrap();
    let mut ours = Scenario::new(bf16((2, 2, 4)), 50, 1);
    assert_eq!(ours.save(&store).failure, None);
    for (key, chunk) in ours.keys() {
        assert_eq!(worker.ask(json!(["get", key])), json!(expected_pieces(&ours, &key, chunk).concat()));
    }
    // The staging memory grows, and is registered again.
    round_trip(&store, "large", 3, 1 << 20);
}
