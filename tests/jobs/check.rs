//! `btl-verbs check`, over sound and broken paths.

use std::io::Write;
use std::net::TcpStream;

use bed::{Bed, Command, Host, Output, Running};

use crate::doctor::BTL_VERBS;
use crate::stage::{On, take_turn};

/// With no Open MPI on the path, as on a host that has none.
fn check(arguments: &str) -> Command {
    let command = Command::new("env").arg("PATH=/nonexistent").arg(&*BTL_VERBS).arg("check");
    command.args(arguments.split_whitespace())
}

/// Starts a listener on a free port, and returns the port too.
fn listen<'bed>(bed: &'bed Bed, address: &str, command: Command) -> (Running<'bed>, String) {
    let command = command.args(["--listen", "--bind", address, "--port", "0"]);
    let listener = bed.start(&command).unwrap();
    listener.wait_for("--port").unwrap();
    let port = listener.stdout().split_whitespace().last().unwrap().into();
    (listener, port)
}

/// The listener's output and the caller's.
fn meet(on: On, listener: Command, caller: Command) -> [Output; 2] {
    let bed = on.bed();
    let (address, host) = match on {
        On::TwoGuests => ("198.19.0.1", Host::Second),
        _ => ("127.0.0.1", Host::First),
    };
    let fabric = bed.fresh_directory().unwrap();
    let (listener, port) = listen(bed, address, listener.env("SOFTWARE_ADAPTER_DIR", &fabric));
    let caller = caller.args([address, "--port", &port]).env("SOFTWARE_ADAPTER_DIR", &fabric);
    let called = bed.run(&caller.on(host)).unwrap();
    [listener.wait().unwrap(), called]
}

#[track_caller]
fn assert_outcome(output: &Output, status: i32, words: &[&str]) {
    let text = format!("{}{}", output.stdout, output.stderr);
    assert!(output.status == status && words.iter().all(|word| text.contains(word)), "{output}");
}

#[test]
fn a_sound_path_passes_on_every_kind_of_link() {
    let _turn = take_turn();
    for (on, port) in
        [(On::Adapter, "udcm"), (On::TwoGuests, "198.18.0.2"), (On::SoftIwarp, "siw0:1")]
    {
        for output in meet(on, check(""), check("")) {
            assert_outcome(&output, 0, &[port, "16496 bytes each way", "a put and a get of"]);
            assert_eq!(output.stderr, "");
        }
    }
}

#[test]
#[ignore = "slow"]
fn a_path_that_drops_large_packets_fails_with_the_mtu_as_its_suspect() {
    let _turn = take_turn();
    let bed = On::TwoGuests.bed();
    let hasty = "--mca btl_verbs_ib_timeout 14";
    // The port's own MTU stays large, as it does behind a switch with a small one.
    bed.shell(Host::First, "ip route add 198.18.0.2 dev net0 mtu lock 1500").unwrap();
    let failed = meet(On::TwoGuests, check(hasty), check(hasty));
    let advised = || check("--mca btl_verbs_mtu 1024");
    let cured = meet(On::TwoGuests, advised(), advised());
    bed.shell(Host::First, "ip route delete 198.18.0.2").unwrap();
    for (failed, cured) in failed.iter().zip(&cured) {
        assert_outcome(failed, 1, &["64 bytes each way", "failed", "btl_verbs_mtu 1024"]);
        assert_outcome(cured, 0, &["MTU 1024"]);
    }
}

#[test]
fn hosts_with_different_queues_both_say_so() {
    let _turn = take_turn();
    for output in meet(On::Adapter, check("--mca btl_verbs_receive_queues S,4096,8"), check("")) {
        assert_outcome(&output, 1, &["4096", "16496", "btl_verbs_receive_queues"]);
    }
}

#[test]
fn a_host_without_a_usable_port_says_why_before_it_calls() {
    let _turn = take_turn();
    let command = check("--listen --bind 127.0.0.1 --port 0 --mca btl_verbs_if_include mlx5_9");
    let output = On::Adapter.bed().run(&command).unwrap();
    assert_outcome(
        &output,
        1,
        &["no RDMA port is usable", "btl_verbs_if_include does not name it"],
    );
}

#[test]
fn a_caller_that_is_no_check_is_turned_away() {
    let _turn = take_turn();
    let (listener, port) = listen(On::Adapter.bed(), "127.0.0.1", check(""));
    let mut stranger = TcpStream::connect(format!("127.0.0.1:{port}")).unwrap();
    stranger.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    assert_outcome(&listener.wait().unwrap(), 1, &["did not introduce itself"]);
}
