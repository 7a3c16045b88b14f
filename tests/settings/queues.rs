//! Queue lists from real job scripts, and the limits that depend on them.

use mca_btl_verbs::protocol::config::{DEFAULT_MESSAGE_BYTES, QueueSpec};
use mca_btl_verbs::settings::receive_queues_text;
use mca_btl_verbs::verbs::Speed;

use crate::{accepted, refusal};

/// The list with every field spelt out.
fn spelt_out(text: &str) -> String {
    receive_queues_text(&accepted(&[&format!("openib_receive_queues={text}")]).transport.queues)
}

/// The eager limit, the rendezvous eager limit and the largest send.
fn limits(pairs: &[&str]) -> [usize; 3] {
    let module = accepted(pairs).module;
    [module.eager_limit, module.rndv_eager_limit, module.max_send_size]
}

const OPENIB_DEFAULT: &str =
    "S,128,256,192,128:S,2048,1024,1008,64:S,12288,1024,1008,64:S,65536,1024,1008,64";

#[test]
fn omitted_fields_take_openibs_defaults() {
    for (text, expected) in [
        (
            OPENIB_DEFAULT,
            "S,128,256,192,128,64:S,2048,1024,1008,64,256:S,12288,1024,1008,64,256:\
             S,65536,1024,1008,64,256",
        ),
        ("P,65536,256,192,128", "P,65536,256,192,128,4"),
        ("P,65536,64", "P,65536,64,48,32,4"),
        (
            "P,128,32:P,2048,32:P,12288,32:P,65536,32",
            "P,128,32,24,16,4:P,2048,32,24,16,4:P,12288,32,24,16,4:P,65536,32,24,16,4",
        ),
        ("P,128,32:P,2048,32:P,12288,32", "P,128,32,24,16,4:P,2048,32,24,16,4:P,12288,32,24,16,4"),
        (
            "S,4096,1024:S,12288,512:S,65536,512",
            "S,4096,1024,768,192,256:S,12288,512,384,96,128:S,65536,512,384,96,128",
        ),
        ("S,4096,2048,1024,32", "S,4096,2048,1024,32,512"),
        ("S,65536,8,4,2", "S,65536,8,4,2,2"),
        ("P,128,4:P,65536,4", "P,128,4,3,2,4:P,65536,4,3,2,4"),
        ("S,4096,,,8", "S,4096,256,192,8,64"),
        ("S,4096,1:P,8192,1", "S,4096,1,0,1,1:P,8192,1,0,2,1"),
    ] {
        assert_eq!(spelt_out(text), expected);
    }
}

#[test]
fn lists_that_were_cut_short_work() {
    for (text, expected) in [
        (
            "S,4096,128:S,12288,128:S,65536,12",
            "S,4096,128,96,24,32:S,12288,128,96,24,32:S,65536,12,9,2,3",
        ),
        ("S,12288,128,64,32:S,65536,128,64,3", "S,12288,128,64,32,32:S,65536,128,64,3,32"),
        ("S,4096,128,:S,65536:", "S,4096,128,96,24,32:S,65536,256,192,48,64"),
    ] {
        assert_eq!(spelt_out(text), expected);
    }
}

#[test]
fn unsorted_lists_are_sorted_and_the_later_of_one_size_stays() {
    assert_eq!(
        spelt_out(&format!("P,65536,256,192,128:{OPENIB_DEFAULT}")),
        spelt_out(OPENIB_DEFAULT)
    );
    assert_eq!(spelt_out("s, 64k, 64 : p, 1k, 8"), "P,1024,8,6,4,4:S,65536,64,48,12,16");
}

#[test]
fn xrc_queues_run_as_shared() {
    assert_eq!(
        spelt_out("X,128,256,192,128:X,2048,256,128,32:X,12288,256,128,32:X,65536,256,128,32"),
        "S,128,256,192,128,64:S,2048,256,128,32,64:S,12288,256,128,32,64:S,65536,256,128,32,64"
    );
    assert_eq!(
        spelt_out("X,9216,256,128,32:X,65536,256,128,32"),
        "S,9216,256,128,32,64:S,65536,256,128,32,64"
    );
}

#[test]
fn a_bad_list_is_refused_with_the_entry_at_fault() {
    let nine: Vec<_> = (1..=9).map(|size| format!("S,{size}k,8")).collect();
    for (text, cause) in [
        ("S,128,8:Q,4096,8", "but it has \"Q,4096,8\""),
        ("S,4096,8:S", "but it has \"S\""),
        ("P,4096,8,4,2,1,1", "but it has \"P,4096,8,4,2,1,1\""),
        ("S,4096,8,8", "the low of \"S,4096,8,8\" is a whole number from 0 to 7"),
        ("P,4096,8,4,0", "the window of"),
        ("S,4096,0", "the num of"),
        ("S,4096,8,4,2,9", "the initial of"),
        ("S,8m,8", "the size of"),
        ("S,4096,8;S,8192,8", "the num of"),
        ("S,64,8", "128 or more"),
        (":", "but it has 0"),
        (&nine.join(":"), "but it has 9"),
    ] {
        let message = refusal(&[&format!("verbs_receive_queues={text}")]);
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_small_largest_queue_lowers_only_defaulted_limits() {
    let queues = "openib_receive_queues=P,128,32:P,2048,32:P,12288,32";
    assert_eq!(limits(&[queues]), [12288; 3]);
    assert_eq!(limits(&[queues, "verbs_eager_limit=1k"]), [1024, 1024, 12288]);
    for name in ["eager_limit", "max_send_size"] {
        let message = refusal(&[queues, &format!("verbs_{name}=64k")]);
        let start = format!("btl_verbs_{name} = \"64k\" (test) must be at most 12288, the largest");
        assert!(message.starts_with(&start) && message.contains("P,12288,32"), "{message}");
    }
}

#[test]
fn an_eager_limit_is_honoured_down_to_what_ob1_needs() {
    for (typed, eager) in [(56, 96), (64, 96), (128, 128), (136, 136), (1024, 1024), (16000, 16000)]
    {
        let pair = format!("openib_eager_limit={typed}");
        assert_eq!(limits(&[&pair]), [eager, eager, DEFAULT_MESSAGE_BYTES]);
    }
}

#[test]
fn a_large_eager_limit_raises_the_send_size_and_the_default_queue() {
    for bytes in [32767, 65536] {
        let pairs = [&format!("openib_eager_limit={bytes}"), "openib_max_send_size=4096"];
        assert_eq!(limits(&pairs), [bytes; 3]);
        assert_eq!(accepted(&pairs).transport.queues, [QueueSpec::default_for(bytes)]);
    }
}

#[test]
fn a_small_send_size_lowers_a_defaulted_eager_limit() {
    assert_eq!(limits(&["openib_max_send_size=4096", "openib_rndv_eager_limit=4096"]), [4096; 3]);
    assert_eq!(limits(&["verbs_max_send_size=1", "verbs_rndv_eager_limit=1m"]), [128; 3]);
}

const SPEEDS: [Speed; 3] = [
    Speed { megabits: 25_000, posts_by_system_call: false },
    Speed { megabits: 100_000, posts_by_system_call: false },
    Speed { megabits: 100_000, posts_by_system_call: true },
];

#[test]
fn the_device_changes_only_a_defaulted_eager_limit() {
    let limits = |given: &[&str]| SPEEDS.map(|it| accepted(given).module.eager_limit_at(it));
    assert_eq!(limits(&[]), [16496, 12400, 32880]);
    assert_eq!(limits(&["verbs_eager_limit=16496"]), [16496; 3]);
    assert_eq!(limits(&["verbs_max_send_size=4096"]), [4096; 3]);
    assert_eq!(
        SPEEDS.map(|it| accepted(&[]).module.rndv_eager_limit_at(it)),
        [16496, 12400, 16384]
    );
    assert_eq!(limits(&["verbs_receive_queues=S,64k,16"]), [16496, 12400, 16496]);
}

#[test]
fn a_pipelined_message_is_longer_than_its_copied_parts() {
    let module = accepted(&["openib_min_rdma_pipeline_size=256k"]).module;
    assert_eq!(
        SPEEDS.map(|it| module.min_rdma_pipeline_size_at(it)),
        [16496, 12400, 32880].map(|eager_limit| Some(eager_limit + (1 << 20)))
    );
}
