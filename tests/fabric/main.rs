//! Holds `Verbs` to the contract of `Fabric`, on each kind of device and by each connection method.
//!
//! Each test runs this same program again on its bed, where the case itself runs.

mod connections;
mod pair;
mod parking;
mod ports;
mod transfers;

use std::env;
use std::sync::LazyLock;

use bed::{Adapter, Bed, Command, Driver, Guests, Host};
use mca_btl_verbs::protocol::wire::modex::Method;
use mca_btl_verbs::verbs::{Filter, Options};

/// Set for the run on the bed.
const ON_BED: &str = "FABRIC_TEST_ON_BED";

static ROCE: LazyLock<Bed> = LazyLock::new(|| guest(Driver::Rxe));
static IWARP: LazyLock<Bed> = LazyLock::new(|| guest(Driver::Siw));
static INFINIBAND: LazyLock<Bed> = LazyLock::new(|| Bed::adapter(Adapter::default()).unwrap());

static CXGB4: LazyLock<Bed> =
    LazyLock::new(|| Bed::adapter(Adapter { profile: "cxgb4", ..Adapter::default() }).unwrap());

fn guest(driver: Driver) -> Bed {
    let bed = Bed::guests(&Guests { driver, devices: 2, ..Guests::one() }).unwrap();
    bed.shell(Host::First, "ip address add fd00:18::1/64 dev net0").unwrap();
    bed
}

fn run(bed: &LazyLock<Bed>, test_path: &str, prepare: fn(Command) -> Command, case: impl Fn()) {
    if env::var_os(ON_BED).is_some() {
        return case();
    }
    let (_, test) = test_path.split_once("::").unwrap();
    let command = Command::new(env::current_exe().unwrap()).args(["--exact", test]);
    let output =
        bed.run(&prepare(command.env(ON_BED, "1").time_limit(2 * pair::PATIENCE))).unwrap();
    assert!(output.success() && output.stdout.contains(" 1 passed"), "{output}");
}

fn by(method: Method, subnet: &str) -> Options {
    let subnets = Filter::Include(vec![subnet.parse().unwrap()]);
    Options { subnets, methods: vec![method], ..Options::default() }
}

/// Makes a test of each case, which runs on `$bed` with `$options`.
macro_rules! cases {
    ($bed:ident, $options:expr; $($file:ident::$case:ident $(($prepare:expr))?),+ $(,)?) => {$(
        #[test]
        fn $case() {
            let path = concat!(module_path!(), "::", stringify!($case));
            let prepare = |command| { $(let command = $prepare(command);)? command };
            run(&$bed, path, prepare, || $file::$case($options));
        }
    )+};
}

/// Makes a module of the cases that hold everywhere, and of any more that are listed.
macro_rules! suite {
    ($name:ident, $bed:ident, $options:expr; $($more:tt)*) => {
        mod $name {
            use super::*;
            cases! { $bed, $options;
                connections::a_port_can_connect_to_itself,
                connections::a_rejection_carries_its_reply,
                connections::disconnecting_flushes_receives_and_tells_the_peer,
                connections::a_request_can_be_given_up_before_its_answer,
                connections::hundreds_of_requests_at_once_all_connect,
                connections::closing_in_any_order_leaks_nothing,
                transfers::sends_of_every_form_arrive_in_order,
                transfers::writes_and_reads_move_registered_memory,
                transfers::a_wrong_key_fails_the_request,
                transfers::the_service_queue_wakes_the_waiter_each_time,
                transfers::software_atomics_end_with_their_registration,
                $($more)*
            }
        }
    };
}

/// A suite for a device with InfiniBand's transport, which iWARP lacks.
macro_rules! full_suite {
    ($name:ident, $bed:ident, $options:expr; $($more:tt)*) => {
        suite! { $name, $bed, $options;
            connections::settings_reach_the_queue_pair,
            transfers::device_atomics_return_the_old_value,
            transfers::a_shared_queue_makes_senders_wait_and_drains,
            $($more)*
        }
    };
}

/// The cases in which an address plays a part.
macro_rules! ipv6_suite {
    ($name:ident, $bed:ident, $method:expr) => {
        mod $name {
            use super::*;
            cases! { $bed, by($method, "fd00:18::/64");
                connections::a_port_can_connect_to_itself,
                connections::a_rejection_carries_its_reply,
                transfers::writes_and_reads_move_registered_memory,
            }
        }
    };
}

full_suite! { roce_rdmacm, ROCE, by(Method::Rdmacm, "198.18.0.0/24");
    connections::a_request_that_is_dropped_breaks,
    connections::a_request_that_nobody_listens_for_breaks,
    ports::two_devices_are_two_rails,
    ports::filters_say_what_they_removed,
    ports::a_device_is_open_once,
    ports::another_librarys_events_are_not_taken_for_ours,
    ports::the_mtu_leaves_room_for_headers_on_the_network_device,
    ports::a_taken_listening_port_is_the_reason_given,
    ports::a_removed_device_ends_its_connections,
    ports::an_overrun_completion_queue_loses_its_rail_once,
}
full_suite! { roce_udcm, ROCE, by(Method::Udcm, "198.18.0.0/24");
    connections::a_resent_step_arrives_again,
    ports::handshakes_resume_after_the_link_was_down,
    ports::two_devices_are_two_rails,
    ports::too_little_locked_memory_is_named(|command: Command| command.as_user(4096)),
}
ipv6_suite! { roce_rdmacm_ipv6, ROCE, Method::Rdmacm }
ipv6_suite! { roce_udcm_ipv6, ROCE, Method::Udcm }
full_suite! { infiniband, INFINIBAND, Options::default();
    connections::a_resent_step_arrives_again,
}
suite! { iwarp, IWARP, by(Method::Rdmacm, "198.18.0.0/24");
    connections::a_request_that_is_dropped_breaks,
    connections::a_request_that_nobody_listens_for_breaks,
    ports::two_devices_are_two_rails,
    ports::a_device_is_open_once,
    ports::iwarp_offers_no_shared_queue,
}
ipv6_suite! { iwarp_ipv6, IWARP, Method::Rdmacm }

mod cxgb4 {
    use super::*;
    cases! { CXGB4, Options::default();
        parking::disconnecting_a_queue_pair_loses_no_others_completion,
        parking::only_unconnected_queue_pairs_are_parked_and_only_so_many,
    }
}
