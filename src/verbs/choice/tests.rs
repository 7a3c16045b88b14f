//! Ports as real hosts describe them.

use rdma_sys::ibv_port_state::IBV_PORT_DOWN;

use super::*;

const LINK_LOCAL: &str = "fe80::202:c9ff:fe00:1";
const V1: bool = false;
const V2: bool = true;

fn netdev(name: &str, index: u32, addresses: &[&str]) -> Netdev {
    let addresses = addresses.iter().map(|text| text.parse().unwrap()).collect();
    Netdev { name: name.into(), index, addresses, ..Netdev::default() }
}

/// Each GID is an index, a value, a type and a network device's index.
fn port(link: Link, gids: &[(u8, &str, bool, u32)]) -> PortFacts {
    let gid = |&(index, value, roce_v2, netdev_index): &(u8, &str, bool, u32)| Gid {
        index,
        value: value.parse().unwrap(),
        roce_v2,
        netdev_index,
    };
    PortFacts {
        device_name: "novel_10".into(),
        number: 1,
        link,
        state: IBV_PORT_ACTIVE,
        lid: 0,
        mtu_bytes: 4096,
        max_request_bytes: 1 << 30,
        megabits: 100_000,
        needs_global_route: false,
        gids: gids.iter().map(gid).collect(),
        pkeys: vec![0xffff],
    }
}

/// Both RoCE versions of every address, on a network device and on one of its VLANs.
fn roce() -> (PortFacts, Vec<Netdev>) {
    let gids = [
        (0, LINK_LOCAL, V1, 2),
        (1, LINK_LOCAL, V2, 2),
        (2, "fd00::5", V1, 2),
        (3, "fd00::5", V2, 2),
        (4, "::ffff:10.0.0.5", V1, 2),
        (5, "::ffff:10.0.0.5", V2, 2),
        (6, "::ffff:13.1.0.5", V1, 7),
        (7, "::ffff:13.1.0.5", V2, 7),
    ];
    let netdevs = vec![
        netdev("eth0", 2, &["fe80::202:c9ff:fe00:1/64", "fd00::5/64", "10.0.0.5/24"]),
        netdev("eth0.13", 7, &["13.1.0.5/16"]),
    ];
    (port(Link::Roce, &gids), netdevs)
}

/// A port in two partitions, with an IPoIB device in each.
fn infiniband() -> (PortFacts, Vec<Netdev>) {
    let mut port = port(Link::InfiniBand, &[(0, LINK_LOCAL, V1, 0), (1, "fe80::", V1, 0)]);
    port.pkeys = vec![0xffff, 0x0108, 0x8108, 0];
    let hardware_address = [&[0, 0, 0, 9], &port.gids[0].value.octets()[..]].concat();
    let ipoib = |name, pkey, addresses| Netdev {
        hardware_address: hardware_address.clone(),
        pkey: Some(pkey),
        ..netdev(name, 3, addresses)
    };
    let netdevs = vec![
        ipoib("ib0.8108", 0x8108, &["10.8.0.5/16"]),
        ipoib("ib0", 0xffff, &["fe80::5/64", "10.1.0.5/16"]),
    ];
    (port, netdevs)
}

/// The GID's index, the address and the method.
fn chosen(host: &(PortFacts, Vec<Netdev>), options: Options) -> Result<String, Unusable> {
    let Choice { source, method, .. } = choose(&host.0, &host.1, &options)?;
    let address = source.address.map_or("none".into(), |subnet| subnet.to_string());
    Ok(format!("{} {address} {method}", source.gid.index))
}

fn any() -> Options {
    Options::default()
}

fn only(method: Method) -> Options {
    Options { methods: vec![method], ..any() }
}

fn interfaces(filter: fn(Vec<String>) -> Filter<String>, name: &str) -> Options {
    Options { interfaces: filter(vec![name.into()]), ..any() }
}

fn subnets(filter: fn(Vec<Subnet>) -> Filter<Subnet>, list: &[&str]) -> Options {
    Options { subnets: filter(list.iter().map(|text| text.parse().unwrap()).collect()), ..any() }
}

#[test]
fn roce_v2_over_ipv4_wins_by_default() {
    assert_eq!(chosen(&roce(), any()).unwrap(), "5 10.0.0.5/24 rdmacm");
    assert_eq!(chosen(&roce(), only(Method::Udcm)).unwrap(), "5 10.0.0.5/24 udcm");
}

#[test]
fn roce_v1_serves_a_device_that_has_nothing_else() {
    let mut host = roce();
    host.0.gids.retain(|gid| !gid.roce_v2);
    assert_eq!(chosen(&host, any()).unwrap(), "4 10.0.0.5/24 rdmacm");
}

#[test]
fn ipv6_needs_no_setting() {
    let mut host = roce();
    host.0.gids.truncate(4);
    assert_eq!(chosen(&host, any()).unwrap(), "3 fd00::5/64 rdmacm");
}

#[test]
fn a_container_finds_its_own_entry_in_a_sparse_table() {
    let gids = [(0, "::", V1, 0), (3, "::ffff:10.0.0.1", V2, 2), (41, "::ffff:10.0.0.9", V2, 30)];
    let host = (port(Link::Roce, &gids), vec![netdev("net1", 30, &["10.0.0.9/24"])]);
    assert_eq!(chosen(&host, any()).unwrap(), "41 10.0.0.9/24 rdmacm");
}

#[test]
fn a_table_of_zeroes_is_unusable_through_no_setting() {
    let host = (port(Link::Roce, &[(0, "::", V1, 0), (1, "::", V2, 0)]), roce().1);
    assert_eq!(chosen(&host, any()), Err(Unusable::NoGid));
    assert_eq!(Unusable::NoGid.setting(), None);
}

#[test]
fn a_link_local_address_is_used_only_when_asked_for() {
    let mut host = roce();
    host.0.gids.truncate(2);
    assert_eq!(chosen(&host, any()), Err(Unusable::NoAddress));
    let wanted = format!("1 {LINK_LOCAL}/64 rdmacm");
    assert_eq!(chosen(&host, subnets(Filter::Include, &["fe80::/10"])).unwrap(), wanted);
    assert_eq!(chosen(&host, Options { gid_index: Some(1), ..any() }).unwrap(), wanted);
}

#[test]
fn a_gid_without_an_address_connects_by_datagrams() {
    let host = (roce().0, vec![netdev("eth0", 2, &[])]);
    assert_eq!(chosen(&host, any()), Err(Unusable::NoAddress));
    assert_eq!(chosen(&host, Options { gid_index: Some(0), ..any() }).unwrap(), "0 none udcm");
}

#[test]
fn gid_index_overrides_the_choice_and_must_exist() {
    let index = |index| Options { gid_index: Some(index), ..any() };
    assert_eq!(chosen(&roce(), index(2)).unwrap(), "2 fd00::5/64 rdmacm");
    assert_eq!(chosen(&roce(), index(8)), Err(Unusable::NoSuchGid(8)));
    assert_eq!(chosen(&infiniband(), index(1)), Err(Unusable::NoSuchGid(1)));
}

#[test]
fn a_vlan_is_picked_by_subnet_or_by_name() {
    for options in [
        subnets(Filter::Include, &["13.0.0.0/8"]),
        subnets(Filter::Exclude, &["10.0.0.0/8"]),
        interfaces(Filter::Include, "eth0.13"),
        interfaces(Filter::Exclude, "eth0"),
    ] {
        assert_eq!(chosen(&roce(), options).unwrap(), "7 13.1.0.5/16 rdmacm");
    }
}

#[test]
fn a_port_outside_the_subnets_does_not_fall_back_to_link_local() {
    for host in [roce(), infiniband()] {
        let include = subnets(Filter::Include, &["192.0.2.0/24"]);
        assert_eq!(chosen(&host, include), Err(Unusable::OutsideSubnets));
        let exclude = subnets(Filter::Exclude, &["0.0.0.0/0", "fd00::/8"]);
        assert_eq!(chosen(&host, exclude), Err(Unusable::InsideExcludedSubnets));
    }
}

#[test]
fn names_match_whole_devices_and_ports_but_no_prefix() {
    for name in ["novel_10", "novel_10:1"] {
        assert!(chosen(&roce(), interfaces(Filter::Include, name)).is_ok());
        assert_eq!(chosen(&roce(), interfaces(Filter::Exclude, name)), Err(Unusable::Excluded));
    }
    for name in ["novel_1", "novel_10:2", "eth"] {
        assert_eq!(chosen(&roce(), interfaces(Filter::Include, name)), Err(Unusable::NotIncluded));
        assert!(chosen(&roce(), interfaces(Filter::Exclude, name)).is_ok());
    }
}

#[test]
fn a_port_that_is_not_active_says_why() {
    let mut host = infiniband();
    host.0.state = IBV_PORT_DOWN;
    assert_eq!(chosen(&host, any()), Err(Unusable::Down));
    host.0.state = IBV_PORT_INIT;
    assert_eq!(chosen(&host, any()), Err(Unusable::Unmanaged));
}

#[test]
fn infiniband_needs_an_address_only_for_rdmacm() {
    let bare = (infiniband().0, Vec::new());
    assert_eq!(chosen(&bare, any()).unwrap(), "0 none udcm");
    assert_eq!(chosen(&bare, only(Method::Rdmacm)).unwrap_err().setting(), Some("cpc_include"));
    assert_eq!(chosen(&infiniband(), any()).unwrap(), "0 10.1.0.5/16 udcm");
    assert_eq!(chosen(&infiniband(), only(Method::Rdmacm)).unwrap(), "0 10.1.0.5/16 rdmacm");
}

#[test]
fn a_partition_is_joined_as_a_full_member_and_through_its_own_ipoib_device() {
    let (port, netdevs) = infiniband();
    for pkey in [0x8108, 0x0108] {
        let options = Options { pkey: Some(pkey), ..only(Method::Rdmacm) };
        let choice = choose(&port, &netdevs, &options).unwrap();
        assert_eq!((choice.pkey_index, choice.pkey), (2, 0x0108));
        assert_eq!(choice.source.netdev.unwrap().name, "ib0.8108");
        assert!(matches!(choose(&port, &netdevs[1..], &options), Err(Unusable::NoMethod(_))));
    }
    for pkey in [0x8109, 0] {
        let options = Options { pkey: Some(pkey), ..any() };
        assert_eq!(chosen(&infiniband(), options), Err(Unusable::NoSuchPartition(pkey)));
    }
}

#[test]
fn iwarp_finds_its_address_by_mac_and_has_only_rdmacm() {
    let ethernet = |addresses| Netdev {
        hardware_address: vec![0, 7, 0x43, 1, 2, 3],
        ..netdev("eth1", 4, addresses)
    };
    let port = port(Link::Iwarp, &[(0, "7:4301:203::", V1, 0)]);
    let mut host = (port, vec![roce().1.remove(0), ethernet(&["fe80::1/64", "10.2.0.5/24"])]);
    assert_eq!(chosen(&host, any()).unwrap(), "0 10.2.0.5/24 rdmacm");
    assert_eq!(chosen(&host, only(Method::Udcm)), Err(Unusable::NoMethod("rdmacm")));
    host.1[1] = ethernet(&["fe80::1/64"]);
    assert_eq!(chosen(&host, any()), Err(Unusable::NoAddress));
}

#[test]
fn a_roce_mtu_fits_the_network_device_that_has_the_address() {
    let (port, mut netdevs) = roce();
    (netdevs[0].mtu_bytes, netdevs[1].mtu_bytes) = (Some(4096), Some(1500));
    let on = |name| choose(&port, &netdevs, &interfaces(Filter::Include, name)).unwrap().mtu_bytes;
    assert_eq!([on("eth0"), on("eth0.13")], [2048, 1024]);

    let (port, mut netdevs) = infiniband();
    netdevs.iter_mut().for_each(|ipoib| ipoib.mtu_bytes = Some(2044));
    assert_eq!(choose(&port, &netdevs, &any()).unwrap().mtu_bytes, 4096);
}
