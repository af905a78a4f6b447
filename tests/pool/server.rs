//! A real Mooncake master, and a client of Mooncake's own that lends it memory.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Lines, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use ascend_sfa::pool::{MooncakeOptions, MooncakeStore};
use serde_json::Value;

/// A child that is killed when dropped.
pub struct Process(Child);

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

pub struct Server {
    pub address: String,
    pub lender: RefCell<Process>,
    replies: RefCell<Lines<BufReader<ChildStdout>>>,
    pub master: Process,
}

/// Waits for something that Mooncake does in its own time.
pub fn eventually(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(60), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
}

impl Server {
    /// `flags` go to the master.
    pub fn start(lent_mib: usize, flags: &[&str]) -> Self {
        let interfaces = std::fs::read_to_string("/proc/self/net/dev").unwrap();
        let isolated = interfaces.lines().skip(2).all(|line| line.trim_start().starts_with("lo:"));
        assert!(isolated, "Mooncake listens on every interface; run these tests with `scripts/test pool`");
        let wheel = std::env::var("ASCEND_SFA_MOONCAKE_LIBRARY").unwrap();
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [port, metrics] = listeners.map(|listener| listener.local_addr().unwrap().port());
        let mut master = Command::new(Path::new(&wheel).join("mooncake_master"));
        master.args(["--rpc_address=127.0.0.1", "--metrics_host=127.0.0.1", "--rpc_thread_num=2"]);
        master.args([format!("--rpc_port={port}"), format!("--metrics_port={metrics}")]);
        master.args(["--enable_http_metadata_server=false", "--client_ttl=60"]).args(flags);
        let master = Process(master.spawn().unwrap());
        let address = format!("127.0.0.1:{port}");
        eventually("the master listens", || TcpStream::connect(&address).is_ok());

        let mut python = Command::new("python3");
        python.args([concat!(env!("CARGO_MANIFEST_DIR"), "/tests/pool/lender.py"), &address]);
        python.arg((lent_mib << 20).to_string()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut lender = Process(python.spawn().unwrap());
        let replies = RefCell::new(BufReader::new(lender.0.stdout.take().unwrap()).lines());
        let server = Self { address, lender: RefCell::new(lender), replies, master };
        server.reply();
        server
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
        writeln!(self.lender.borrow_mut().0.stdin.as_mut().unwrap(), "{command}").unwrap();
        self.reply()
    }

    /// Mooncake logs to standard output too, so replies are marked.
    fn reply(&self) -> Value {
        let reply =
            |line: std::io::Result<String>| serde_json::from_str(line.unwrap().strip_prefix('=')?).ok();
        self.replies.borrow_mut().find_map(reply).expect("lender.py has ended")
    }
}
