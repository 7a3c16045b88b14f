//! The TCP connection that stands in for Open MPI's modex.
//!
//! Each side sends two lines of JSON: its introduction, then its verdict, which is null or an error.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result, anyhow, bail};
use mca_btl_verbs::protocol::fabric::MAX_RAILS;

/// Far more than both lines need.
const MAX_BYTES: u64 = 64 << 10;

pub struct Introduction {
    pub modex_entry: Vec<u8>,
    pub window_address: u64,
    pub window_bytes: usize,
    pub window_keys: [u32; MAX_RAILS],
}

pub struct Meeting {
    stream: TcpStream,
    /// Read on a thread, so that the transport keeps running meanwhile.
    lines: Receiver<String>,
    peer_has_passed: bool,
    pub step_limit: Duration,
}

impl Meeting {
    pub fn listen(address: IpAddr, port: u16, step_limit: Duration) -> Result<Self> {
        let listener = TcpListener::bind((address, port))
            .with_context(|| format!("cannot listen on {address}, port {port}"))?;
        let port = listener.local_addr()?.port();
        println!("Waiting. On the other host, run: btl-verbs check THIS_HOST --port {port}");
        Self::new(listener.accept()?.0, step_limit)
    }

    pub fn call(host: &str, port: u16, step_limit: Duration) -> Result<Self> {
        let addresses = (host, port).to_socket_addrs();
        let mut stream = Err(io::ErrorKind::NotFound.into());
        for address in addresses.with_context(|| format!("cannot find the host {host}"))? {
            stream = stream.or_else(|_| TcpStream::connect_timeout(&address, step_limit));
        }
        let hint = "Start `btl-verbs check --listen` there first";
        let stream =
            stream.map_err(|error| anyhow!("cannot reach {host}, port {port}: {error}. {hint}"));
        Self::new(stream?, step_limit)
    }

    fn new(stream: TcpStream, step_limit: Duration) -> Result<Self> {
        let (sender, lines) = mpsc::channel();
        let reader = BufReader::new(stream.try_clone()?.take(MAX_BYTES));
        thread::spawn(move || {
            reader.lines().map_while(Result::ok).try_for_each(|it| sender.send(it))
        });
        Ok(Self { stream, lines, peer_has_passed: false, step_limit })
    }

    pub fn exchange(&mut self, ours: &Introduction) -> Result<Introduction> {
        const STRANGER: &str = "the other side did not introduce itself as `btl-verbs check`";
        let fields = (&ours.modex_entry, ours.window_address, ours.window_bytes, ours.window_keys);
        writeln!(self.stream, "{}", serde_json::to_string(&fields)?).context(STRANGER)?;
        let line = self.lines.recv_timeout(self.step_limit).ok().context(STRANGER)?;
        let (modex_entry, window_address, window_bytes, window_keys) =
            serde_json::from_str(&line).ok().context(STRANGER)?;
        Ok(Introduction { modex_entry, window_address, window_bytes, window_keys })
    }

    /// Tells the other side how the steps went here, if it is still listening.
    pub fn announce(&mut self, outcome: &Result<()>) {
        let verdict = outcome.as_ref().err().map(|error| error.root_cause().to_string());
        writeln!(self.stream, "{}", serde_json::json!(verdict)).ok();
    }

    /// Whether the other side has passed every step yet. Its failure is an error.
    pub fn peer_has_passed(&mut self) -> Result<bool> {
        match self.lines.try_recv() {
            Ok(line) => match serde_json::from_str::<Option<String>>(&line)? {
                None => self.peer_has_passed = true,
                Some(error) => {
                    bail!("the other host says: {}", error.replace(char::is_control, " "))
                }
            },
            Err(TryRecvError::Disconnected) if !self.peer_has_passed => {
                bail!("the other host hung up")
            }
            Err(_) => {}
        }
        Ok(self.peer_has_passed)
    }
}
