//! Finding, choosing and losing ports, in a guest with two devices.

use std::process::Command;
use std::time::Duration;

use mca_btl_verbs::protocol::card::Link;
use mca_btl_verbs::protocol::fabric::*;
use mca_btl_verbs::protocol::fault::Status;
use mca_btl_verbs::verbs::{Filter, Options, Rights, Unusable, Verbs, survey};

use crate::pair::*;
use crate::transfers::Window;

fn shell(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

fn on(names: &[&str], options: &Options) -> Options {
    let interfaces = Filter::Include(names.iter().map(|&name| name.into()).collect());
    Options { interfaces, subnets: Filter::All, ..options.clone() }
}

fn reason(options: &Options, netdev: &str) -> Unusable {
    let mut ports = survey(options).ports.into_iter();
    ports.find(|port| port.netdev.as_deref() == Some(netdev)).unwrap().verdict.unwrap_err()
}

pub fn two_devices_are_two_rails(options: Options) {
    let mut pair = Pair::open(&on(&["net0", "net1"], &options));
    let verbs = &pair.ends[ACTIVE].verbs;
    let describe = |rail: &Capabilities| {
        (rail.port.device, rail.port.address().unwrap().to_string(), rail.port.subnet_bits)
    };
    let found: Vec<_> = verbs.rails().iter().map(describe).collect();
    assert_eq!(found, [(0, "198.18.0.1".into(), 120), (1, "198.18.1.1".into(), 120)]);
    assert_eq!(verbs.registrar().devices(), 2);

    let readable = Rights { remote_read: true, ..Rights::default() };
    let source = Window::new(&pair.ends[PASSIVE], vec![77], readable);
    for rail in 0..2 {
        pair.ends.iter_mut().for_each(|end| end.rail = rail);
        let writable = Rights { local_write: true, ..Rights::default() };
        let copy = Window::new(&pair.ends[ACTIVE], vec![0], writable);
        let mut queue_pairs = pair.connect(OWN);
        pair.complete(&queue_pairs[ACTIVE], Operation::Read(source.remote(rail)), copy.all());
        assert_eq!(copy.words(), [77]);
        pair.ends[ACTIVE].verbs.halt(&mut queue_pairs[ACTIVE], &step(50));
        pair.expect_notice(PASSIVE, step(50), "disconnected 2");
    }
}

pub fn filters_say_what_they_removed(options: Options) {
    assert_eq!(reason(&options, "net1"), Unusable::OutsideSubnets);
    let named = on(&["rxe1:1", "rxe", "net0", "rxe0:2"], &options);
    assert_eq!(survey(&named).unmatched, ["rxe", "rxe0:2"]);
    let one = Options { max_ports: Some(1), ..named };
    assert_eq!(reason(&one, "net1"), Unusable::BeyondMaxPorts(1));
    assert!(Verbs::open(&on(&["absent"], &options)).0.is_none());
}

pub fn a_taken_listening_port_is_the_reason_given(options: Options) {
    let options = Options { listen_port: 18515, ..options };
    let first = End::open(&options);
    assert_eq!(first.port().service, 18515);
    let reason = reason(&options, "net0").to_string();
    assert!(reason.starts_with("rdma_bind_addr failed: Address already in use"), "{reason}");
}

pub fn too_little_locked_memory_is_named(options: Options) {
    let reason = reason(&options, "net0");
    assert!(matches!(reason, Unusable::Memlock { limit_bytes: 4096, .. }), "{reason}");
}

pub fn iwarp_offers_no_shared_queue(options: Options) {
    let end = End::open(&options);
    assert_eq!((end.port().link, end.capabilities().max_shared_depth), (Link::Iwarp, 0));
}

/// Adds a device that no other test uses, and gives the options that choose it.
fn own_device(netdev: &str, number: u8, options: &Options) -> Options {
    shell(&format!(
        "ip link add {netdev} type dummy
         ip address add 198.18.{number}.1/24 dev {netdev}
         ip link set {netdev} up
         rdma link add rxe{number} type rxe netdev {netdev}"
    ));
    let options = on(&[netdev], options);
    eventually("its address", || Verbs::open(&options).0);
    options
}

/// Soft-RoCE stops every queue pair when its link goes down, the one for datagrams included.
pub fn handshakes_resume_after_the_link_was_down(options: Options) {
    let options = own_device("flapping", 8, &options);
    let mut pair = Pair::open(&options);
    shell("ip link set flapping down");
    assert!(Verbs::open(&options).0.is_none());
    shell("ip link set flapping up");
    eventually("its address", || Verbs::open(&options).0);
    pair.collect();
    let queue_pairs = pair.connect(OWN);
    pair.greet(&queue_pairs);
}

pub fn a_removed_device_ends_its_connections(options: Options) {
    let options = own_device("doomed", 9, &options);
    let mut pair = Pair::open(&options);
    let [_active, passive] = pair.connect(OWN);
    let inbox = pair.ends[PASSIVE].buffers(1, 64, Access::Local);
    pair.ends[PASSIVE].receive_into(Receiver::Own(&passive), &inbox);
    // Soft-RoCE makes the deletion wait until this process has ended.
    shell("ip link delete doomed >/dev/null 2>&1 &");
    assert_eq!(pair.completion(PASSIVE).result, Err(Status::Flushed));
    let waiter = pair.ends[PASSIVE].verbs.waiter();
    eventually("the waiter to sleep again", || {
        pair.collect();
        (!waiter.wait(Some(Duration::from_millis(200)))).then_some(())
    });
}

pub fn an_overrun_completion_queue_loses_its_rail_once(options: Options) {
    let mut pair = Pair::open(&options);
    pair.ends[PASSIVE].verbs.open_channel(0, Channel::Service, 1).unwrap();
    let [active, passive] = pair.connect(Receives::Own { depth: 8, channel: Channel::Service });
    let inbox = pair.ends[PASSIVE].buffers(8, 64, Access::Local);
    pair.ends[PASSIVE].receive_into(Receiver::Own(&passive), &inbox);
    for _ in &inbox {
        pair.ends[ACTIVE].request(&active, Operation::Send, Data::Inline(b"x"));
    }
    let waiter = pair.ends[PASSIVE].verbs.waiter();
    let losses = eventually("a loss, and then quiet", || {
        pair.collect();
        let signals = pair.ends[PASSIVE].signals.iter().map(describe);
        let losses: Vec<_> = signals.filter(|signal| signal.starts_with("lost")).collect();
        (!losses.is_empty() && !waiter.wait(Some(Duration::from_millis(200)))).then_some(losses)
    });
    assert_eq!(losses, ["lost 0: the local device is gone or has failed (CQ error)"]);
}
