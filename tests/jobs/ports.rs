//! Hosts with several ports and unlike addresses find each other, with no setting.

use bed::{Driver, Host, Rank, Summary};

use crate::diagnosis::wrapped;
use crate::network::{Network, complaints};
use crate::stage::{Cases, On};

const LARGE_BYTES: u64 = 400_000;

/// Connects both ways, and has rank 1 read one large message.
fn traffic() -> Cases {
    Cases::new(&format!("count=5 ping_pong largest={LARGE_BYTES} one_large_message"))
}

fn two_ports() -> Network {
    Network::new(Driver::Rxe, 2)
}

fn gids(rank: &Rank) -> Vec<&str> {
    rank.ports.iter().map(|port| port.gid.as_str()).collect()
}

#[track_caller]
fn assert_gids(summary: &Summary, first: &str, second: &str) {
    assert_eq!([gids(summary.rank(0)), gids(summary.rank(1))], [[first], [second]]);
    assert_eq!(summary.rank(1).ports[0].rdma_bytes, LARGE_BYTES);
}

#[track_caller]
fn assert_striped(summary: &Summary) {
    let [first, second] = &summary.rank(1).ports[..] else { panic!("not two ports: {summary:?}") };
    assert_eq!(first.rdma_bytes + second.rdma_bytes, LARGE_BYTES);
    assert!(first.rdma_bytes.abs_diff(second.rdma_bytes) < LARGE_BYTES / 10, "{summary:?}");
}

/// Each way of connecting finds its route differently.
fn by_each_method(network: &Network, check: impl Fn(&Summary)) {
    check(&network.summary(&traffic()));
    check(&network.summary(&traffic().set("cpc_include=udcm")));
}

#[test]
fn large_transfers_stripe_over_both_ports() {
    let network = two_ports();
    assert_striped(&network.summary(&traffic()));
    let windows = Cases::new("count=5 largest=200000 created_window fetch_and_add");
    for rank in network.summary(&windows).ranks {
        assert!(rank.ports.iter().all(|port| port.rdma_bytes >= 200_000), "{rank:?}");
    }
}

#[test]
#[ignore = "slow in guests"]
fn large_transfers_stripe_over_iwarp() {
    assert_striped(&Network::new(Driver::Siw, 2).summary(&traffic()));
}

#[test]
#[ignore = "slow"]
fn ports_pair_by_reachability_when_their_names_are_swapped() {
    let network = two_ports();
    network.on(
        Host::Second,
        "rdma link delete rxe0; rdma link delete rxe1
         rdma link add rxe0 type rxe netdev net1; rdma link add rxe1 type rxe netdev net0",
    );
    let summary = network.summary(&traffic());
    let gid_of_rxe0 = |rank: &Rank| {
        rank.ports.iter().find(|port| port.device == "rxe0").map(|port| port.gid.clone()).unwrap()
    };
    assert_eq!(gid_of_rxe0(summary.rank(0)), "::ffff:198.18.0.1");
    assert_eq!(gid_of_rxe0(summary.rank(1)), "::ffff:198.18.1.2");
    assert_striped(&summary);
    // Each rank names its first port for atomics, and those are now on different links.
    network.summary(&Cases::new("count=5 fetch_and_add exclusive_lock"));
}

#[test]
fn a_port_that_the_peer_lacks_is_left_idle() {
    let network = two_ports();
    network.on(Host::First, "rdma link delete rxe0");
    let summary = network.summary(&traffic());
    let used = summary.rank(1).ports.iter().filter(|port| port.rdma_bytes > 0);
    assert!(used.map(|port| &port.gid).eq(["::ffff:198.18.1.2"]), "{summary:?}");
}

#[test]
#[ignore = "slow in guests"]
fn a_port_that_is_up_and_fails_to_open_gets_a_warning() {
    let network = two_ports();
    network.on_both(
        "mkdir -p /run/cgroup; mountpoint -q /run/cgroup || mount -t cgroup2 none /run/cgroup
         echo +rdma >/run/cgroup/cgroup.subtree_control; mkdir -p /run/cgroup/ranks",
    );
    // That rank is not the first on its host.
    let join = r#"[ "$PMIX_RANK" != 3 ] || echo $$ >/run/cgroup/ranks/cgroup.procs; exec "$@""#;
    let cases = wrapped(&["sh", "-c", join, "sh"], "count=2 largest=1000 alltoall").ranks(4);
    let cases = cases.mca("btl", "self,tcp,verbs").mca("mpi_yield_when_idle", 1);
    // With one object, the port can be surveyed but not used.
    for (objects, setting, words) in [
        (1, "max_btls=2", Some("does without rxe1:1: ibv_")),
        (1, "max_btls=1", None),
        (0, "ipaddr_include=198.18.0.0/24", None),
        (0, "if_include=rxe1", Some("RDMA cannot be used on guest-b: rxe1: ibv_alloc_pd")),
    ] {
        network.on_both(&format!("echo rxe1 hca_object={objects} >/run/cgroup/ranks/rdma.max"));
        let output = cases.verify(network.run(&cases.clone().set(setting)));
        let says = |line: &&str| words.is_some_and(|words| line.contains(words));
        let warnings = complaints(&output);
        assert!(warnings.len() == words.iter().len() && warnings.iter().all(says), "{output}");
    }
}

#[test]
#[ignore = "slow in guests"]
fn subnet_filters_choose_the_ports() {
    let network = two_ports();
    for filter in ["ipaddr_include=198.18.1.0/24", "ipaddr_exclude=198.18.0.0/24"] {
        let summary = network.summary(&traffic().set(filter));
        assert_gids(&summary, "::ffff:198.18.1.1", "::ffff:198.18.1.2");
    }
}

#[test]
#[ignore = "slow in guests"]
fn a_rank_prefers_the_port_on_its_numa_node() {
    let network = two_ports();
    // A guest has one node, so rxe0 is made to name CPUs that no rank has.
    network.on_both(
        "device=$(realpath /sys/class/infiniband/rxe0) far=$(mktemp -d)
         mkdir $far/device; echo f000 >$far/device/local_cpus
         mount -t overlay far -o lowerdir=$far:$device $device",
    );
    let [near, any] = ["max_btls=1", "max_btls=1 ignore_locality=1"]
        .map(|settings| network.summary(&traffic().set(settings)));
    network.on_both("umount /sys/class/infiniband/rxe0/");
    assert_gids(&near, "::ffff:198.18.1.1", "::ffff:198.18.1.2");
    assert_gids(&any, "::ffff:198.18.0.1", "::ffff:198.18.0.2");
}

#[test]
fn a_job_runs_in_a_partition_of_its_own() {
    let summary = traffic().set("pkey=0x8108").summary(On::Adapter);
    assert_eq!(summary.rank(1).ports[0].rdma_bytes, LARGE_BYTES);
}

/// The place of an IPv4 address in the GID table of `rxe0`.
fn gid_index(network: &Network, host: Host, address: [u8; 4]) -> u8 {
    let [a, b, c, d] = address;
    let search = format!(
        "cd /sys/class/infiniband/rxe0/ports/1/gids
         until grep -ls 'ffff:{a:02x}{b:02x}:{c:02x}{d:02x}' ?; do sleep 0.1; done"
    );
    network.on(host, &search).trim().parse().unwrap()
}

#[test]
#[ignore = "slow"]
fn each_host_finds_its_gid_in_a_sparse_table() {
    let network = Network::roce();
    network.on(
        Host::Second,
        "ip address delete 198.18.0.2/24 dev net0
         for subnet in 20 21 22; do ip address add 198.18.$subnet.2/24 dev net0; done
         ip address add 198.18.0.2/24 dev net0",
    );
    let index = gid_index(&network, Host::Second, [198, 18, 0, 2]);
    network.on(Host::Second, "ip address flush dev net0 to 198.18.20.0/22");
    assert!(index >= gid_index(&network, Host::First, [198, 18, 0, 1]) + 3);
    by_each_method(&network, |it| assert_gids(it, "::ffff:198.18.0.1", "::ffff:198.18.0.2"));
}

#[test]
#[ignore = "slow in guests"]
fn gid_index_overrides_the_choice() {
    let network = Network::roce();
    network.on_both("ip address add 198.18.20.$guest/24 dev net0");
    let index = gid_index(&network, Host::First, [198, 18, 20, 1]);
    assert_eq!(index, gid_index(&network, Host::Second, [198, 18, 20, 2]));
    let summary = network.summary(&traffic().set(&format!("gid_index={index}")));
    assert_gids(&summary, "::ffff:198.18.20.1", "::ffff:198.18.20.2");
}

const IPV6_ONLY: &str =
    "ip -4 address flush dev net0; ip address add 2001:db8::$guest/64 dev net0 nodad";

#[test]
#[ignore = "slow"]
fn ipv6_alone_needs_no_setting() {
    let network = Network::roce();
    network.on_both(IPV6_ONLY);
    by_each_method(&network, |summary| assert_gids(summary, "2001:db8::1", "2001:db8::2"));
}

#[test]
#[ignore = "repeats the run on another driver"]
fn ipv6_alone_needs_no_setting_on_iwarp() {
    let network = Network::iwarp();
    network.on_both(IPV6_ONLY);
    assert_eq!(network.summary(&traffic()).rank(1).ports[0].rdma_bytes, LARGE_BYTES);
}

#[test]
#[ignore = "slow in guests"]
fn roce_crosses_a_router_with_no_setting() {
    let network = Network::roce();
    // The second guest's end of the link becomes a router, with the guest behind it.
    network.on(
        Host::Second,
        "rdma link delete rxe0
         ip netns add router
         ip link set net0 netns router
         ip link add routed0 mtu 9000 type veth peer name inner mtu 9000 netns router
         ip netns exec router sh -ec '
             echo 1 >/proc/sys/net/ipv4/ip_forward
             ip address add 198.18.0.254/24 dev net0; ip link set net0 up
             ip address add 198.18.30.254/24 dev inner; ip link set inner up'
         ip address add 198.18.30.2/24 dev routed0; ip link set routed0 up
         ip route add 198.18.0.0/24 via 198.18.30.254
         rdma link add rxe0 type rxe netdev routed0",
    );
    network.on(Host::First, "ip route add 198.18.30.0/24 via 198.18.0.254");
    by_each_method(&network, |it| assert_gids(it, "::ffff:198.18.0.1", "::ffff:198.18.30.2"));
}
