//! Stopping the transport, once it has sent what it accepted.

use std::time::{Duration, Instant};
use std::{net::Ipv6Addr, sync::atomic::Ordering::Release, thread};

use super::{explain, helper, report, state::State};
use crate::protocol::{COUNTERS, Event, Port, Report};
use crate::verbs::without_sigpipe;

/// Leaves the CPU to peers and software devices while the last sends drain.
const CLOSING_PAUSE: Duration = Duration::from_micros(50);
/// The pause grows to this while a peer computes.
const MAX_CLOSING_PAUSE: Duration = Duration::from_millis(2);

/// Does nothing the second time. ob1 is gone by now, so there are no up-calls.
pub fn stop() {
    let Some(state) = State::replace(None) else { return };
    let (transport, start) = (&state.transport, Instant::now());
    transport.close();
    // The helper's timers end the wait for a peer that is silent.
    while {
        transport.poll(|event| match event {
            Event::Frame(frame) => transport.release(frame),
            Event::Report(Report::Sent(sent, _)) if !sent.is_ours() => _ = sent.into_raw(),
            _ => {}
        });
        !transport.is_closed()
    } {
        thread::sleep((start.elapsed() / 1000).clamp(CLOSING_PAUSE, MAX_CLOSING_PAUSE));
    }
    state.is_stopped.store(true, Release);
    helper::join();
    explain::warn_of(&transport.take_losses());
    explain::tell(&transport.take_news(), &transport.modex_entry().ports);
    if state.settings.summary {
        print_summary(&state);
    }
    // A driver may write to its sockets as they are closed.
    without_sigpipe(|| drop(state));
}

fn print_summary(state: &State) {
    let (own, counters) = (report::own_process(), state.counters());
    let prefix = format!("rank={} host={}", own.name.rank, own.host);
    let cache = state.registrations.describe();
    let ports = state.transport.rails().iter().enumerate().map(|(rail, capabilities)| {
        let Port { number, gid, mtu_bytes, method, .. } = capabilities.port;
        let device = capabilities.name.rsplit_once(':').map_or("", |(device, _)| device);
        let (gid, bytes) = (Ipv6Addr::from(gid), state.transport.rma_bytes(rail));
        format!(
            "{prefix} device={device} port={number} gid={gid} mtu={mtu_bytes} method={method} \
             rdma_bytes={bytes} registration_cache={cache}"
        )
    });
    let counts = COUNTERS.iter().map(|it| format!(" {}={}", it.name, (it.read)(&counters)));
    report::print(ports.chain([prefix.clone() + &counts.collect::<String>()]));
}
