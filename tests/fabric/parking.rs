//! Ending queue pairs on the software adapter's cxgb4, where a flush loses waiting completions.

use std::iter;

use mca_btl_verbs::protocol::fabric::*;
use mca_btl_verbs::verbs::Options;

use crate::pair::*;

const MESSAGES: usize = 5;

/// The messages that are reported, of those that were waiting when their receiver disconnected another
/// queue pair.
fn messages_that_outlast_a_disconnect(options: &Options, is_connected: bool) -> usize {
    let mut pair = Pair::open(options);
    let [active, passive] = pair.connect(OWN);
    let connection = is_connected.then(|| pair.connect(OWN));
    let [sender, receiver] = &mut pair.ends;
    let inbox = receiver.buffers(MESSAGES + 1, 64, Access::Local);
    receiver.receive_into(&passive.data, &inbox[1..]);
    let [_its_peer, mut loser] = connection.unwrap_or_else(|| {
        let mut requester = receiver.queue_pair(3, OWN);
        receiver.verbs.connect(&mut requester, &sender.port(), &step(10)).unwrap();
        [sender.queue_pair(4, OWN), requester]
    });
    receiver.receive_into(&loser.data, &inbox[..is_connected.into()]);
    for _ in 0..MESSAGES {
        sender.request(&active, Operation::Send, Data::Inline(b"waits"));
        eventually("the send", || (sender.cq(CqKind::Main).poll().unwrap() == 1).then_some(()));
    }
    receiver.verbs.disconnect(&mut loser, &step(50));
    drop(loser);
    let count = receiver.cq(CqKind::Main).poll().unwrap();
    (0..count).filter(|&index| receiver.cq(CqKind::Main).completion(index).result == Ok(5)).count()
}

pub fn disconnecting_a_queue_pair_loses_no_others_completion(options: Options) {
    let trusting = Options { lifted_quirks: vec!["flush"], ..options.clone() };
    for is_connected in [false, true] {
        assert_eq!(messages_that_outlast_a_disconnect(&options, is_connected), MESSAGES);
        assert_eq!(messages_that_outlast_a_disconnect(&trusting, is_connected), 1);
    }
}

pub fn only_unconnected_queue_pairs_are_parked_and_only_so_many(options: Options) {
    let mut pair = Pair::open(&options);
    drop(pair.connect(OWN));
    let end = &mut pair.ends[ACTIVE];
    assert_eq!(end.verbs.parked_queue_pairs(), 0);
    let parked = iter::repeat_with(|| {
        drop(end.queue_pair(3, OWN));
        end.verbs.parked_queue_pairs()
    });
    assert!(parked.take(1100).eq((1..=1100).map(|made| made.min(1024))));
}
