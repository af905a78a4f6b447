//! The pool on a real Mooncake store. `scripts/test pool` runs these, in a network namespace of their own.

use std::time::Duration;

use ascend_sfa::Error;
use ascend_sfa::pool::{Key, Keys, MooncakeStore, Presence, Reason, Store};
use serde_json::{Value, json};

use crate::command::{CASE, key};
use crate::program::{self, Finished};
use crate::scenario::{MAIN_SIZES, Scenario, bf16};
use crate::server::{Server, eventually};
use crate::{diagnosis, lookup, prefix, values};

pub fn lookup_command(address: &str, prepare: impl FnOnce(&mut std::process::Command)) -> Finished {
    let store = if address.contains("://") { address.to_owned() } else { format!("mooncake://{address}") };
    let mut command = program::command(["pool", "lookup", "-", "--json", "--store", &store]);
    prepare(command.env_remove("MC_FORCE_TCP"));
    program::finish(&mut command, CASE.as_bytes())
}

/// Puts random values, and reads them back.
pub fn round_trip(store: &dyn Store, name: &str, count: usize, size: usize) {
    let keys = Keys::new((0..count).map(|number| format!("{name}{number}"))).unwrap();
    let (mut values, mut read) = (vec![0; count * size], vec![0; count * size]);
    fastrand::Rng::with_seed(6).fill(&mut values);
    assert_eq!(store.put(&keys, &Vec::from_iter(values.chunks(size))).unwrap(), vec![Ok(()); count]);
    assert_eq!(store.get(&keys, &mut Vec::from_iter(read.chunks_mut(size))).unwrap(), vec![Ok(size); count]);
    assert!(read == values);
}

#[test]
#[ignore = "needs Mooncake: scripts/test pool"]
fn keeps_the_contract_past_its_batch_limits() {
    let server = Server::start(256, &[]);
    let store = server.connect();
    lookup::keeps_the_contract(&store);
    round_trip(&store, "small", 5000, 100);
    // The size of DeepSeek-V3.2's values at DCP8.
    round_trip(&store, "large", 3, 61 * 409_600);
    let keys = Keys::new((0..40_000).rev().map(|number| format!("small{number}"))).unwrap();
    let expected = [vec![Presence::Absent; 35_000], vec![Presence::Present; 5000]].concat();
    assert!(store.exists(&keys).unwrap() == expected);
}

#[test]
#[ignore = "needs Mooncake: scripts/test pool"]
fn a_new_cluster_gives_the_uncached_answer_and_any_removed_key_ends_the_hit() {
    let server = Server::start(64, &[]);
    let store = server.connect();
    for sizes in MAIN_SIZES {
        let mut scenario = Scenario::new(bf16(sizes), 14 * sizes.2, 1);
        let remove = |key: &str| assert_eq!(server.python(json!(["remove", key])), 0);
        prefix::resumes_up_to_any_removed_key(&mut scenario, &store, remove);
        scenario.space = scenario.space.layerwise(3).unwrap();
        prefix::resumes_up_to_any_removed_key(&mut scenario, &store, remove);
    }
}

#[test]
#[ignore = "needs Mooncake: scripts/test pool"]
fn values_pass_between_us_and_mooncakes_python_client() {
    let server = Server::start(64, &[]);
    let (store, mut ours) = (server.connect(), Scenario::new(bf16((2, 2, 4)), 50, 1));
    ours.save(&store);
    for (key, chunk) in ours.keys() {
        assert_eq!(
            server.python(json!(["get", key])),
            json!(values::expected_pieces(&ours, &key, chunk).concat())
        );
    }

    let theirs = Scenario::new(bf16((2, 2, 4)), 50, 2);
    for (key, chunk) in theirs.keys() {
        assert_eq!(server.python(json!(["put", key, values::expected_pieces(&theirs, &key, chunk)])), 0);
    }
    assert_eq!(theirs.resume(&store).tokens, 48);

    let (key, chunk) = theirs.keys().remove(4);
    let pieces = values::expected_pieces(&theirs, &key, chunk);
    for wrong in [pieces[1..].to_vec(), [&pieces[..], &pieces[..1]].concat()] {
        assert_eq!(
            [server.python(json!(["remove", key])), server.python(json!(["put", key, wrong]))],
            [0, 0]
        );
        assert_eq!(theirs.resume(&store).tokens, 16 * chunk);
    }
}

#[test]
#[ignore = "needs Mooncake: scripts/test pool"]
fn a_value_of_another_dcp_is_explained() {
    let server = Server::start(16, &[]);
    diagnosis::names_the_other_dcp(|| {
        server.python(json!(["clear"]));
        Box::new(server.connect())
    });
}

#[test]
#[ignore = "needs Mooncake: scripts/test pool"]
fn eviction_only_shortens_hits() {
    let server = Server::start(16, &["--default_kv_lease_ttl=500"]);
    let (store, mut config) = (server.connect(), bf16((2, 2, 4)));
    // Values of 96 KiB, so that each request takes 1.5 MiB of the 16.
    config.shape.latent_dim = 4096;
    config.shape.heads = 2;
    let mut scenarios: Vec<_> = (0..14).map(|seed| Scenario::new(config, 66, 100 * seed)).collect();
    for scenario in &mut scenarios {
        eventually("a save finds room", || scenario.save(&store).failure.is_none());
    }
    let (mut whole, mut torn) = (0, 0);
    for scenario in &scenarios {
        let keys = scenario.keys();
        // Asking leases them, but the lease is short, so the hit may still shrink.
        let answers = store.exists(&Keys::new(keys.iter().map(|(key, _)| key)).unwrap()).unwrap();
        let lost = keys.iter().zip(answers).filter(|(_, answer)| *answer != Presence::Present);
        let lost: Vec<_> = lost.map(|((_, chunk), _)| *chunk).collect();
        let loaded = scenario.resume(&store);
        assert!(loaded.tokens <= 16 * lost.iter().min().unwrap_or(&4));
        whole += usize::from(loaded.tokens == 64);
        torn += lost.iter().filter(|chunk| lost.iter().filter(|other| other == chunk).count() < 4).count();
    }
    assert!(whole > 0 && torn > 0, "{whole} whole requests, {torn} keys lost from chunks that kept others");
}

#[test]
#[ignore = "needs Mooncake: scripts/test pool"]
fn a_hit_whose_lender_was_killed_loads_nothing() {
    let server = Server::start(64, &["--client_ttl=5"]);
    let (store, mut scenario) = (server.connect(), Scenario::new(bf16((2, 2, 4)), 50, 1));
    scenario.save(&store);
    assert_eq!(scenario.resume(&store).tokens, 48);
    server.lender.process.signal("KILL");
    // The master has not noticed yet.
    assert_eq!(scenario.space.lookup(&scenario.prompt, 0, &store).unwrap().tokens, 48);
    let loaded = scenario.resume(&store);
    assert!(loaded.tokens == 0 && loaded.miss.is_some(), "{loaded:?}");
    let hit = || scenario.space.lookup(&scenario.prompt, 0, &store).unwrap();
    eventually("the keys are gone", || hit().miss.is_some_and(|miss| miss.reason == Reason::Absent));
    assert!(scenario.save(&store).failure.unwrap().to_string().contains("no client lends"));
}

#[test]
#[ignore = "needs Mooncake: scripts/test pool"]
fn a_master_that_hangs_or_dies_gives_a_miss_in_bounded_time() {
    let server = Server::start(64, &[]);
    let mut options = server.options();
    options.timeout = Duration::from_secs(3);
    let (store, mut scenario) =
        (MooncakeStore::connect(&options).unwrap(), Scenario::new(bf16((2, 2, 2)), 20, 1));
    scenario.save(&store);
    let cause = |scenario: &Scenario| match scenario.resume(&store) {
        loaded if loaded.tokens == 0 => loaded.miss.unwrap().reason.to_string(),
        loaded => panic!("{loaded:?}"),
    };
    let reported = |run: Finished| {
        let report: Value = serde_json::from_str(&run.stdout).unwrap();
        assert_eq!((run.status, &report["hit_tokens"]), (1, &json!(0)), "{}", run.stderr);
        report["first_missing"]["reason"].to_string()
    };

    server.master.signal("STOP");
    assert!(cause(&scenario).contains("no answer in 3s"));
    assert!(cause(&scenario).contains("still not answered"));
    server.master.signal("CONT");
    eventually("the client recovers", || scenario.resume(&store).tokens == 16);
    server.master.signal("STOP");
    assert!(
        reported(lookup_command(&server.address, |command| _ = command.args(["--timeout", "1"])))
            .contains("no answer")
    );

    server.master.signal("KILL");
    assert!(cause(&scenario).starts_with("store error"));
    assert!(scenario.save(&store).failure.is_some());
    assert!(matches!(MooncakeStore::connect(&options), Err(Error::Store(_))));
    assert!(reported(lookup_command(&server.address, |_| ())).contains("no Mooncake master"));
}

#[test]
#[ignore = "needs Mooncake: scripts/test pool"]
fn the_command_names_the_missing_shard() {
    let server = Server::start(64, &[]);
    for key in [key(0, "c0ffee"), key(1, "c0ffee"), key(0, "decade")] {
        assert_eq!(server.python(json!(["put", key, [[1]]])), 0);
    }
    // Once with the library named, and once found in the wheel that python3 has.
    for variable in ["UNSET", "ASCEND_SFA_MOONCAKE_LIBRARY"] {
        let report = lookup_command(&server.address, |command| _ = command.env_remove(variable)).json();
        assert_eq!(
            (&report["hit_tokens"], &report["first_missing"]["reason"]),
            (&json!(256), &json!("absent"))
        );
        assert_eq!(report["first_missing"]["key"].as_str().unwrap().parse::<Key>().unwrap().dcp, 1);
    }
}
