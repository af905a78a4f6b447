//! Real stores as they are deployed: with tenants, with elected masters, with disks and with short leases.

use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use ascend_sfa::Error;
use ascend_sfa::pool::{Keys, MooncakeOptions, MooncakeStore, Store};
use serde_json::json;

use crate::command::key;
use crate::mooncake::{lookup_command, round_trip};
use crate::server::{Process, Server, eventually, flood, free_ports, start_lender, start_master};

fn read(store: &dyn Store, key: &str, size: usize) -> ascend_sfa::Result<Vec<u8>> {
    let mut value = vec![0; size];
    store.get(&Keys::new([key])?, &mut [&mut value])?.remove(0).map(|_| value)
}

#[test]
#[ignore = "needs Mooncake: scripts/test pool"]
fn another_tenants_keys_look_absent_and_we_say_so() {
    let folder = tempfile::tempdir().unwrap();
    let policy = folder.path().join("tenants.yaml");
    std::fs::write(&policy, "version: 1\ntenants:\n  - name: team-a\n    quota: 8MB\n").unwrap();
    let policy = format!("--tenant_quota_connector_uri={}", policy.display());
    let (_master, address) = start_master(&["--enable_multi_tenants", &policy]);
    let worker = start_lender(&address, 16, "tcp", "team-a");
    for shard in 0..2 {
        assert_eq!(worker.ask(json!(["put", key(shard, "c0ffee"), [[1]]])), 0);
    }
    let report = lookup_command(&address, |_| ()).json();
    assert_eq!(report["hit_tokens"], 0);
    assert!(report["note"].as_str().unwrap().contains("tenant_id"), "{report}");

    let mut options = MooncakeOptions::new(&address).unwrap();
    let put =
        MooncakeStore::connect(&options).unwrap().put(&Keys::new(["a"]).unwrap(), &[b"a"]).unwrap().remove(0);
    assert!(put.unwrap_err().to_string().contains("no quota for the default one"));
    options.tenant = "team-a".into();
    assert!(matches!(MooncakeStore::connect(&options), Err(Error::Unsupported { .. })));
}

#[test]
#[ignore = "needs Mooncake: scripts/test pool"]
fn a_master_is_found_through_etcd() {
    let folder = tempfile::tempdir().unwrap();
    let [clients, peers, dead] = free_ports().map(|port| format!("127.0.0.1:{port}"));
    let mut etcd = Command::new("etcd");
    etcd.arg("--data-dir").arg(folder.path().join("etcd"));
    etcd.args(["listen", "advertise"].map(|kind| format!("--{kind}-client-urls=http://{clients}")));
    etcd.args(["listen", "initial-advertise"].map(|kind| format!("--{kind}-peer-urls=http://{peers}")));
    let _etcd = Process(etcd.arg(format!("--initial-cluster=default=http://{peers}")).spawn().unwrap());
    eventually("etcd listens", || TcpStream::connect(&clients).is_ok());
    let _master = start_master(&["--enable_ha", &format!("--etcd_endpoints={clients}")]);

    // One member of the list is down.
    let address = format!("etcd://{dead};{clients}");
    let worker = start_lender(&address, 16, "tcp", "default");
    round_trip(&MooncakeStore::connect(&MooncakeOptions::new(&address).unwrap()).unwrap(), "value", 3, 100);
    for shard in 0..2 {
        assert_eq!(worker.ask(json!(["put", key(shard, "c0ffee"), [[1]]])), 0);
    }
    assert_eq!(lookup_command(&address, |_| ()).json()["hit_tokens"], 256);

    let error =
        MooncakeStore::connect(&MooncakeOptions::new(&format!("etcd://{dead}")).unwrap()).err().unwrap();
    assert!(error.to_string().contains(&format!("no etcd server at {dead}")), "{error}");
}

#[test]
#[ignore = "needs Mooncake: scripts/test pool"]
fn a_value_that_is_only_on_disk_is_read() {
    let folder = tempfile::tempdir().unwrap();
    let disk = format!("--root_fs_dir={}", folder.path().display());
    let server = Server::start(16, &[&disk, "--default_kv_lease_ttl=2000"]);
    let value = Vec::from_iter(0..=255);
    assert_eq!(server.python(json!(["put", "old", [value]])), 0);
    eventually("it is on disk", || server.python(json!(["on_disk", "old"])) == true);
    // Asking has leased it.
    std::thread::sleep(Duration::from_millis(2100));
    let store = server.connect();
    flood(&store, 40);
    assert_eq!(server.python(json!(["in_memory", "old"])), false);
    assert_eq!(read(&store, "old", 256), Ok(value));

    let mut options = server.options();
    options.buffer_bytes = 0;
    let error = read(&MooncakeStore::connect(&options).unwrap(), "old", 256).unwrap_err();
    assert!(error.to_string().contains("buffer_bytes"), "{error}");
}

#[test]
#[ignore = "needs Mooncake: scripts/test pool"]
fn a_read_that_outlasts_its_lease_is_tried_once_more() {
    let server = Server::start(16, &["--default_kv_lease_ttl=1500"]);
    let store = server.connect();
    assert_eq!(store.put(&Keys::new(["a"]).unwrap(), &[b"one"]).unwrap(), [Ok(())]);
    server.lender.process.signal("STOP");
    let value = std::thread::scope(|scope| {
        let reader = scope.spawn(|| read(&store, "a", 3));
        std::thread::sleep(Duration::from_secs(3));
        server.lender.process.signal("CONT");
        reader.join().unwrap()
    });
    assert_eq!(value, Ok(b"one".to_vec()));

    // No read of this size ends within a millisecond.
    let server = Server::start(128, &["--default_kv_lease_ttl=1"]);
    let store = server.connect();
    assert_eq!(store.put(&Keys::new(["a"]).unwrap(), &[&vec![0; 48 << 20]]).unwrap(), [Ok(())]);
    let error = read(&store, "a", 48 << 20).map(drop).unwrap_err().to_string();
    assert!(error.contains("-707") && error.contains("default_kv_lease_ttl"), "{error}");
}
