//! A real Mooncake master, and a client of Mooncake's own that lends it memory.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Lines, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use ascend_sfa::pool::{Keys, MooncakeOptions, MooncakeStore, Store};
use serde_json::Value;

/// A child that is killed when dropped.
pub struct Process(pub Child);

impl Process {
    pub fn signal(&self, name: &str) {
        let script = format!("kill -{name} {}", self.0.id());
        assert!(Command::new("bash").args(["-c", &script]).status().unwrap().success());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

/// A Python program of this folder that answers one JSON command a line.
pub struct Script {
    pub process: Process,
    commands: ChildStdin,
    replies: RefCell<Lines<BufReader<ChildStdout>>>,
}

impl Script {
    pub fn start(python: &str, name: &str, arguments: &[&str]) -> Self {
        let mut command = Command::new(python);
        command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/pool").join(name)).args(arguments);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let commands = child.stdin.take().unwrap();
        let replies = RefCell::new(BufReader::new(child.stdout.take().unwrap()).lines());
        let script = Self { process: Process(child), commands, replies };
        script.reply();
        script
    }

    pub fn ask(&self, command: Value) -> Value {
        writeln!(&self.commands, "{command}").unwrap();
        self.reply()
    }

    /// Mooncake logs to standard output too, so replies are marked.
    fn reply(&self) -> Value {
        let reply =
            |line: std::io::Result<String>| serde_json::from_str(line.unwrap().strip_prefix('=')?).ok();
        self.replies.borrow_mut().find_map(reply).expect("the script has ended")
    }
}

/// Waits for something that Mooncake does in its own time.
pub fn eventually(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(60), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
}

/// The folder of the installed wheel.
pub fn wheel() -> PathBuf {
    std::env::var_os("ASCEND_SFA_MOONCAKE_LIBRARY").unwrap().into()
}

pub fn free_ports<const N: usize>() -> [u16; N] {
    let interfaces = std::fs::read_to_string("/proc/self/net/dev").unwrap();
    let isolated = interfaces.lines().skip(2).all(|line| line.trim_start().starts_with("lo:"));
    assert!(isolated, "Mooncake listens on every interface; run these tests with `scripts/test pool`");
    let listeners = [(); N].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    listeners.map(|listener| listener.local_addr().unwrap().port())
}

/// Starts a master with these flags. Returns it and its address, once it listens.
pub fn start_master(flags: &[&str]) -> (Process, String) {
    let [port, metrics] = free_ports();
    let mut master = Command::new(wheel().join("mooncake_master"));
    master.args(["--rpc_address=127.0.0.1", "--metrics_host=127.0.0.1", "--rpc_thread_num=2"]);
    master.args([format!("--rpc_port={port}"), format!("--metrics_port={metrics}")]);
    master.args(["--enable_http_metadata_server=false", "--client_ttl=60"]).args(flags);
    let master = Process(master.spawn().unwrap());
    let address = format!("127.0.0.1:{port}");
    eventually("the master listens", || TcpStream::connect(&address).is_ok());
    (master, address)
}

pub fn start_lender(master: &str, lent_mib: usize, protocol: &str, tenant: &str) -> Script {
    Script::start("python3", "lender.py", &[master, &(lent_mib << 20).to_string(), protocol, tenant])
}

pub struct Server {
    pub address: String,
    pub lender: Script,
    pub master: Process,
}

impl Server {
    /// `flags` go to the master.
    pub fn start(lent_mib: usize, flags: &[&str]) -> Self {
        let (master, address) = start_master(flags);
        Self { lender: start_lender(&address, lent_mib, "tcp", "default"), address, master }
    }

    pub fn options(&self) -> MooncakeOptions {
        MooncakeOptions::new(&self.address).unwrap()
    }

    /// Our client, which lends nothing, so that every value crosses TCP.
    pub fn connect(&self) -> MooncakeStore {
        MooncakeStore::connect(&self.options()).unwrap()
    }

    /// Runs a command of lender.py.
    pub fn python(&self, command: Value) -> Value {
        self.lender.ask(command)
    }
}

/// Puts so many values of 1 MiB, which pushes older ones without a lease out of a smaller store.
pub fn flood(store: &dyn Store, mib: usize) {
    let value = vec![0; 1 << 20];
    for number in 0..mib {
        let keys = Keys::new([format!("filler{number}")]).unwrap();
        eventually("a put finds room", || store.put(&keys, &[&value]).unwrap() == [Ok(())]);
    }
}
