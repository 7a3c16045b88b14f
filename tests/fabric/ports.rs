//! Finding, choosing and losing ports, in a guest with two devices.

use std::process::Command;
use std::time::Duration;
use std::{fs, mem, ptr};

use mca_btl_verbs::protocol::fabric::*;
use mca_btl_verbs::protocol::fault::Status;
use mca_btl_verbs::protocol::wire::modex::Link;
use mca_btl_verbs::verbs::{Filter, Options, Rights, Unusable, Verbs, survey};
use rdma_sys::ibv_qp_attr_mask as Mask;
use rdma_sys::*;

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
        pair.ends[ACTIVE].verbs.disconnect(&mut queue_pairs[ACTIVE], &step(50));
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
    for end in &mut pair.ends {
        let events: Vec<_> = end.events.drain(..).map(|event| describe(&event)).collect();
        assert!(!events.is_empty() && events.iter().all(|it| it == "port 0"), "{events:?}");
    }
    let queue_pairs = pair.connect(OWN);
    pair.greet(&queue_pairs);
}

pub fn a_removed_device_ends_its_connections(options: Options) {
    let options = own_device("doomed", 9, &options);
    let mut pair = Pair::open(&options);
    let [_active, passive] = pair.connect(OWN);
    let inbox = pair.ends[PASSIVE].buffers(1, 64, Access::Local);
    pair.ends[PASSIVE].receive_into(&passive.data, &inbox);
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
    let _small = pair.ends[PASSIVE].verbs.create_cq(0, CqKind::Service, 1).unwrap();
    let [active, passive] = pair.connect(Receives::Own { depth: 8, cq: CqKind::Service });
    let inbox = pair.ends[PASSIVE].buffers(8, 64, Access::Local);
    pair.ends[PASSIVE].receive_into(&passive.data, &inbox);
    for _ in &inbox {
        pair.ends[ACTIVE].request(&active, Operation::Send, Data::Inline(b"x"));
    }
    let waiter = pair.ends[PASSIVE].verbs.waiter();
    let losses = eventually("a loss, and then quiet", || {
        pair.collect();
        let events = pair.ends[PASSIVE].events.iter().map(describe);
        let losses: Vec<_> = events.filter(|event| event.starts_with("lost")).collect();
        (!losses.is_empty() && !waiter.wait(Some(Duration::from_millis(200)))).then_some(losses)
    });
    assert_eq!(losses, ["lost 0: the local device is gone or has failed (CQ error)"]);
}

/// qedr has only so many contexts for all the ranks of a host.
pub fn a_device_is_open_once(options: Options) {
    let contexts = || {
        let descriptors = fs::read_dir("/proc/self/fd").unwrap();
        let files = descriptors.filter_map(|entry| fs::read_link(entry.unwrap().path()).ok());
        files.filter(|file| file.to_string_lossy().starts_with("/dev/infiniband/uverbs")).count()
    };
    let end = End::open(&options);
    assert_eq!(contexts(), 1);
    drop(end);
    let _again = End::open(&options);
    assert_eq!(contexts(), 1);
}

/// Another library in the process may be using librdmacm's context too.
pub fn another_librarys_events_are_not_taken_for_ours(options: Options) {
    let mut end = End::open(&options);
    // SAFETY: each object is made from a live one, and all are left to the end of the process.
    unsafe {
        let context = *rdma_get_devices(ptr::null_mut());
        let completions = ibv_create_cq(context, 1, ptr::null_mut(), ptr::null_mut(), 0);
        let mut wanted: ibv_qp_init_attr = mem::zeroed();
        (wanted.send_cq, wanted.recv_cq) = (completions, completions);
        wanted.qp_type = ibv_qp_type::IBV_QPT_RC;
        (wanted.cap.max_send_wr, wanted.cap.max_recv_wr) = (1, 16);
        let queue_pair = ibv_create_qp(ibv_alloc_pd(context), &mut wanted);
        let mut change: ibv_qp_attr = mem::zeroed();
        (change.qp_state, change.port_num) = (ibv_qp_state::IBV_QPS_INIT, 1);
        let place = Mask::IBV_QP_PORT | Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_ACCESS_FLAGS;
        assert_eq!(
            ibv_modify_qp(queue_pair, &mut change, (Mask::IBV_QP_STATE | place).0 as i32),
            0
        );
        for _ in 0..16 {
            assert_eq!(ibv_post_recv(queue_pair, &mut mem::zeroed(), &mut ptr::null_mut()), 0);
        }
        // Their flushes overrun the queue, which raises an event.
        change.qp_state = ibv_qp_state::IBV_QPS_ERR;
        assert_eq!(ibv_modify_qp(queue_pair, &mut change, Mask::IBV_QP_STATE.0 as i32), 0);
    }
    assert!(end.verbs.waiter().wait(Some(PATIENCE)), "the event did not reach our context");
    assert_eq!(end.verbs.next_event().as_ref().map(describe), None);
}

/// Soft-RoCE allows 80 bytes for headers, and so offers 4096 here. rdma_cm allows 96.
pub fn the_mtu_leaves_room_for_headers_on_the_network_device(options: Options) {
    let options = own_device("narrow", 7, &options);
    for (netdev_bytes, path_bytes) in [(4192, 4096), (4191, 2048), (1500, 1024)] {
        shell(&format!("ip link set narrow mtu {netdev_bytes}"));
        assert_eq!(End::open(&options).port().mtu_bytes, path_bytes, "{netdev_bytes}");
    }
}
