//! `btl-verbs check`: two processes meet over TCP, then test the RDMA path as two ranks would.
//!
//! Both run the same steps, from the smallest message up, so the step that fails names the suspect.

mod meeting;
mod session;
mod window;

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::value_parser;
use mca_btl_verbs::settings::{self, Settings};
use mca_btl_verbs::verbs::Verbs;

use crate::installation::{self, Installation};
use meeting::Meeting;
use session::Session;

const SMALL_BYTES: usize = 64;
const MTU_SUSPECT: &str = "A small message passed. If this one went unanswered, a switch probably \
                           has a smaller MTU: try `--mca btl_verbs_mtu 1024` on both hosts";

#[derive(clap::Args)]
pub struct Arguments {
    /// The host on which `btl-verbs check --listen` is waiting
    #[arg(required_unless_present = "listen", conflicts_with_all = ["listen", "bind"])]
    host: Option<String>,
    /// Wait for the other host
    #[arg(long)]
    listen: bool,
    /// The address to wait on. `::` adds IPv6
    #[arg(long, value_name = "ADDRESS", default_value_t = Ipv4Addr::UNSPECIFIED.into())]
    bind: IpAddr,
    /// The TCP port on which the two meet
    #[arg(long, default_value_t = 18520)]
    port: u16,
    /// How long each step may take
    #[arg(long, value_name = "SECONDS", default_value_t = 45)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    timeout: u32,
    #[command(flatten)]
    sources: installation::Arguments,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let installation = Installation::examine(&arguments.sources)?;
    let settings = installation.resolve()?;
    let misspellings = settings::misspellings(installation.given.keys().cloned());
    settings.warnings.iter().chain(&misspellings).for_each(|text| warn(text));
    let step_limit = Duration::from_secs(arguments.timeout.into());
    let mut session = Session::new(open(&settings)?, settings.transport, arguments.listen)?;
    let mut meeting = match &arguments.host {
        Some(host) => Meeting::call(host, arguments.port, step_limit)?,
        None => Meeting::listen(arguments.bind, arguments.port, step_limit)?,
    };
    let outcome = run_steps(&mut session, &mut meeting);
    meeting.announce(&outcome);
    outcome?;
    session.finish(&mut meeting)?;
    println!("The RDMA path works in both directions.");
    Ok(())
}

fn warn(text: &str) {
    eprintln!("btl-verbs: warning: {text}");
}

fn open(settings: &Settings) -> Result<Verbs> {
    let (verbs, survey) = Verbs::open(&settings.ports);
    for name in survey.unmatched.iter().filter(|_| settings.warn_nonexistent_if) {
        warn(&format!("{name} is listed, but this host has no such device or port"));
    }
    if survey.ports.is_empty() {
        bail!("this host has no RDMA device");
    }
    verbs.with_context(|| {
        let reasons = survey.ports.iter().filter_map(|port| {
            let reason = port.verdict.as_ref().err()?;
            Some(format!("\n  {}: {reason}. {}", port.name, reason.remedy()))
        });
        format!("no RDMA port is usable:{}", reasons.collect::<String>())
    })
}

fn run_steps(session: &mut Session, meeting: &mut Meeting) -> Result<()> {
    let theirs = meeting.exchange(&session.introduction())?;
    let peer = session.introduce(theirs)?;
    for (local, remote) in &peer.paths {
        println!("path    {local} to {remote}");
    }

    session.trade_messages(&peer, SMALL_BYTES, meeting).context("the first message failed")?;
    println!("passed  a connection, and a message of {SMALL_BYTES} bytes each way");

    let bytes = peer.message_bytes;
    let failed = |what| format!("{what} failed. {MTU_SUSPECT}");
    session
        .trade_messages(&peer, bytes, meeting)
        .with_context(|| failed(format!("a message of {bytes} bytes")))?;
    println!("passed  a message of {bytes} bytes each way");

    let bytes = peer.transfer_bytes;
    session
        .put_and_get_back(&peer, meeting)
        .with_context(|| failed(format!("a transfer of {bytes} bytes")))?;
    println!("passed  a put and a get of {bytes} bytes");
    Ok(())
}
