//! Single values, openib's names for them, and mistakes.

use std::time::Duration;

use mca_btl_verbs::protocol::config::EagerRdma;
use mca_btl_verbs::protocol::wire::modex::Method;
use mca_btl_verbs::settings::{PARAMETERS, Settings, misspellings, why_ignored};
use mca_btl_verbs::verbs::Filter;

use crate::{accepted, refusal};

fn names(list: &[&str]) -> Vec<String> {
    list.iter().map(|name| name.to_string()).collect()
}

#[test]
fn nothing_set_gives_the_defaults_and_no_warning() {
    assert_eq!(Settings { effective: Vec::new(), ..accepted(&[]) }, Settings::default());
}

#[test]
fn no_two_parameters_share_a_name() {
    let mut all: Vec<_> = PARAMETERS.iter().flat_map(|parameter| parameter.full_names()).collect();
    all.sort();
    assert_eq!(all.windows(2).find(|pair| pair[0] == pair[1]), None);
}

#[test]
fn an_openib_value_counts_only_where_its_twin_is_unset() {
    let mtu = |pairs| accepted(pairs).ports.mtu_bytes;
    assert_eq!(mtu(&["openib_ib_mtu=1"]), Some(256));
    assert_eq!(mtu(&["openib_ib_mtu=1", "openib_mtu=2"]), Some(512));
    assert_eq!(mtu(&["openib_ib_mtu=1", "openib_mtu=junk", "verbs_mtu=3"]), Some(1024));
    assert_eq!(mtu(&["openib_mtu=2", "verbs_mtu=auto"]), None);
    assert_eq!(mtu(&["openib_mtu=2", "verbs_mtu="]), None);
}

#[test]
fn interface_lists_are_split_at_commas_and_spaces() {
    let twelve: Vec<_> = (0..12).map(|device| format!("mlx5_{device}:1")).collect();
    for (text, expected) in [
        ("mlx5_0", names(&["mlx5_0"])),
        ("mlx5_0:1,mlx5_0:2", names(&["mlx5_0:1", "mlx5_0:2"])),
        ("\"hfi1_0:1, bnxt_re0:1,\"\r", names(&["hfi1_0:1", "bnxt_re0:1"])),
        ("ib0 # the fast one", names(&["ib0"])),
        ("rxe0:1 MV2 USE RDMA CM=1", names(&["rxe0:1", "MV2", "USE", "RDMA", "CM=1"])),
        (&twelve.join(","), twelve.clone()),
    ] {
        let settings = accepted(&[&format!("openib_if_include={text}")]);
        assert_eq!(settings.ports.interfaces, Filter::Include(expected));
    }
    for text in ["mlx4_0:2", "cxgb3_0", "mlx5_10,mlx5_4", "i40iw0,i40iw1,mlx5_1"] {
        let settings = accepted(&[&format!("openib_if_exclude={text}")]);
        let expected = text.split(',').map(String::from).collect();
        assert_eq!(settings.ports.interfaces, Filter::Exclude(expected));
    }
    assert!(!accepted(&["openib_warn_nonexistent_if=0"]).warn_nonexistent_if);
}

#[test]
fn include_and_exclude_clash_unless_one_is_openibs() {
    assert_eq!(
        refusal(&["verbs_if_include=a", "verbs_if_exclude=b"]),
        "btl_verbs_if_include = \"a\" (test) and btl_verbs_if_exclude = \"b\" (test) are both set, \
         but only one of them may be"
    );
    let interfaces = |pairs| accepted(pairs).ports.interfaces;
    let a = names(&["a"]);
    assert_eq!(
        interfaces(&["verbs_if_include=a", "openib_if_exclude=b"]),
        Filter::Include(a.clone())
    );
    assert_eq!(interfaces(&["verbs_if_exclude=a", "openib_if_include=b"]), Filter::Exclude(a));
}

#[test]
fn fabric_settings_keep_openibs_meaning() {
    let ports = |pair| accepted(&[pair]).ports;
    let subnets = ports("openib_ipaddr_include=192.168.170.0/24, 13.0.0.0/8").subnets;
    let expected = ["192.168.170.0/24", "13.0.0.0/8"].map(|text| text.parse().unwrap());
    assert_eq!(subnets, Filter::Include(expected.into()));
    assert_eq!(ports("openib_cpc_include=rdmacm").methods, [Method::Rdmacm]);
    assert_eq!(ports("openib_cpc_include=udcm").methods, [Method::Udcm]);
    assert_eq!(ports("openib_cpc_exclude=udcm").methods, [Method::Rdmacm]);
    assert_eq!(ports("openib_gid_index=1").gid_index, Some(1));
    assert_eq!(ports("openib_gid_index=0").gid_index, Some(0));
    assert_eq!(ports("openib_pkey=0x8108").pkey, Some(0x8108));
    assert_eq!(ports("openib_ib_pkey_val=0X8100").pkey, Some(0x8100));
    assert_eq!(ports("openib_pkey=0x0").pkey, None);
    assert_eq!(ports("openib_ib_timeout=20").timeout_exponent, 20);
    assert_eq!(ports("openib_ib_min_rnr_timer=25").min_rnr_timer, 25);
    assert_eq!(ports("openib_max_btls=-1").max_ports, None);
    assert_eq!(ports("openib_max_btls=1").max_ports, Some(1));
    assert_eq!(ports("openib_want_fork_support=0").want_fork_support, Some(false));
    assert_eq!(ports("verbs_traffic_class=106").traffic_class, Some(106));
}

#[test]
fn an_mtu_is_a_code_or_bytes() {
    for (text, bytes) in [("4", 2048), ("5", 4096), ("256B", 256), ("512B", 512), ("1k", 1024)] {
        assert_eq!(accepted(&[&format!("openib_ib_mtu={text}")]).ports.mtu_bytes, Some(bytes));
    }
    for (text, bytes) in [("2k", Some(2048)), ("4K", Some(4096)), ("4096", Some(4096)), ("0", None)]
    {
        assert_eq!(accepted(&[&format!("verbs_mtu={text}")]).ports.mtu_bytes, bytes);
    }
}

#[test]
fn sizes_take_suffixes() {
    for text in ["65536", "64k", "64K", "64 kB", "64KiB", "0x10000", " '64k' "] {
        assert_eq!(accepted(&[&format!("verbs_eager_limit={text}")]).module.eager_limit, 65536);
    }
}

#[test]
fn flags_turn_operations_off_but_never_sending() {
    for (text, put, get, atomics) in [
        ("1", false, false, false),
        ("2", true, false, false),
        ("3", true, false, false),
        ("304", false, false, false),
        ("305", false, false, false),
        ("310", true, true, false),
        ("0x10007", true, true, true),
        ("send, get", false, true, false),
        ("send,put,get,fetching-atomics,need-ack,need-csum,hetero-rdma", true, true, true),
    ] {
        let module = accepted(&[&format!("openib_flags={text}")]).module;
        assert_eq!((module.put, module.get, module.atomics), (put, get, atomics), "{text}");
    }
}

#[test]
fn fast_path_settings_reach_the_transport() {
    let transport = |pair| accepted(&[pair]).transport;
    assert_eq!(transport("openib_use_eager_rdma=0").eager_rdma, EagerRdma::Off);
    assert_eq!(transport("openib_use_eager_rdma=1").eager_rdma, EagerRdma::On);
    assert_eq!(transport("openib_use_eager_rdma=-1").eager_rdma, EagerRdma::Automatic);
    assert_eq!(transport("openib_max_eager_rdma=128").max_eager_rdma, 128);
    assert!(!transport("openib_use_message_coalescing=false").coalescing);
    assert_eq!(transport("verbs_software_atomics=On").software_atomics, Some(true));
    assert_eq!(transport("verbs_eager_rdma_size=4k").ring_bytes, 4096);
    assert_eq!(transport("openib_ib_cq_size=8192").min_completions, 8192);
    assert_eq!(transport("openib_max_hw_msg_size=64k").max_request_bytes, 65536);
    assert_eq!(transport("openib_max_hw_msg_size=0").max_request_bytes, 1 << 30);
    for (pair, bytes) in [("openib_max_inline_data=0", 0), ("openib_max_inline_data=-1", 256)] {
        let settings = accepted(&[pair]);
        assert_eq!(settings.transport.max_inline_bytes, bytes);
        assert_eq!(settings.ports.max_inline_bytes, bytes);
    }
}

#[test]
fn seconds_may_be_fractional_and_zero_means_never() {
    let half = Duration::from_millis(500);
    assert_eq!(accepted(&["verbs_stall_report=0.5"]).stall_report, Some(half));
    assert_eq!(accepted(&["verbs_connect_timeout=.5s"]).transport.connect_timeout, half);
    assert_eq!(accepted(&["verbs_probe_interval=0"]).transport.probe_interval, None);
}

#[test]
fn a_refusal_gives_the_name_as_typed_the_value_and_what_is_allowed() {
    assert_eq!(
        refusal(&["openib_ib_timeout=99"]),
        "btl_openib_ib_timeout = \"99\" (test) must be a whole number from 0 to 31"
    );
    for (name, value, allowed) in [
        ("mtu", "9000", "2048 or 4096"),
        ("pkey", "0x18108", "0 to 65535"),
        ("signal_batch", "0", "1 to 1024"),
        ("ib_retry_count", "-1", "0 to 7"),
        ("eager_limit", "64x", "0 to 4m"),
        ("eager_limit", "1,024", "0 to 4m"),
        ("eager_limit", "99999999999999999g", "0 to 4m"),
        ("eager_rdma_size", "100k", "power of two"),
        ("summary", "maybe", "0 or 1"),
        ("cpc_include", "oob", "rdmacm and udcm"),
        ("cpc_exclude", "udcm,rdmacm", "leaves rdmacm or udcm"),
        ("ipaddr_include", "eth0", "10.1.0.0/16"),
        ("if_include", ",", "mlx5_0"),
        ("if_exclude", "“mlx5_0”", "ASCII"),
        ("flags", "send,gett", "send, put, get"),
        ("connect_timeout", "0", "above 0"),
        ("stall_report", "nan", "seconds"),
        ("stall_report", "1e300", "seconds"),
    ] {
        let message = refusal(&[&format!("verbs_{name}={value}")]);
        assert!(message.starts_with(&format!("btl_verbs_{name} = \"{value}\"")), "{message}");
        assert!(message.contains(allowed), "{message}");
    }
}

#[test]
fn a_timeout_of_hours_is_honoured_with_a_warning() {
    assert_eq!(accepted(&["openib_ib_timeout=20"]).warnings, [""; 0]);
    let settings = accepted(&["openib_ib_timeout=30"]);
    assert_eq!(settings.ports.timeout_exponent, 30);
    assert!(settings.warnings[0].ends_with("after 513 minutes"), "{:?}", settings.warnings);
}

#[test]
fn effective_settings_show_the_value_in_force_and_its_origin() {
    let effective = accepted(&["openib_eager_limit=56", "verbs_mtu=2k"]).effective;
    let effective: Vec<_> = effective.iter().map(ToString::to_string).collect();
    assert_eq!(effective.len(), PARAMETERS.len());
    for line in [
        "btl_verbs_eager_limit = 96 (btl_openib_eager_limit, test)",
        "btl_verbs_mtu = 2k (test)",
        "btl_verbs_signal_batch = 64 (default)",
    ] {
        assert!(effective.contains(&line.to_string()), "{line} is not in {effective:#?}");
    }
}

#[test]
fn a_misspelt_name_gets_one_warning_with_the_nearest_real_one() {
    let typed = names(&[
        "btl_verbs_addr_include",
        "btl_verbs_addr_include",
        "btl_verbs_ib_mtu",
        "btl_verbs_SUMARY",
        "btl_verbs_mtu",
        "btl_openib_addr_include",
        "btl_vase_verbose",
    ]);
    let expected = [("SUMARY", "summary"), ("addr_include", "ipaddr_include"), ("ib_mtu", "mtu")];
    let expected = expected.map(|(typed, real)| {
        format!("btl_verbs_{typed} is ignored: no such parameter; the nearest is btl_verbs_{real}")
    });
    assert_eq!(misspellings(typed.into_iter()), expected);
}

#[test]
fn openib_settings_without_a_twin_each_have_a_reason() {
    for (name, reason) in [
        ("allow_ib", "InfiniBand"),
        ("rroce_enable", "subnets"),
        ("allow_different_subnets", "subnets"),
        ("warn_default_gid_prefix", "subnets"),
        ("eager_rdma_num", "eager_rdma_size"),
        ("btls_per_lid", "not supported"),
        ("want_cuda_gdr", "GPU"),
        ("cuda_async_recv", "GPU"),
        ("cuda_rdma_limit", "GPU"),
        ("free_list_max", "send_pool_size"),
        ("addr_include", "btl_verbs_ipaddr_include"),
    ] {
        let why = why_ignored(&format!("btl_openib_{name}")).unwrap();
        assert!(why.contains(reason), "{name}: {why}");
    }
    assert_eq!(why_ignored("btl_openib_connect_rdmacm_port"), None);
}
