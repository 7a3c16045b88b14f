//! Giving up a dial on the software adapter's cxgb4, where a flush loses waiting completions.

use std::iter;

use mca_btl_verbs::protocol::fabric::*;
use mca_btl_verbs::verbs::Options;

use crate::pair::*;

const MESSAGES: usize = 5;

/// The messages that are reported, of those that were waiting when their receiver gave up a dial.
fn messages_that_outlast_a_dial(options: &Options) -> usize {
    let mut pair = Pair::open(options);
    let [active, passive] = pair.connect(OWN);
    let [sender, receiver] = &mut pair.ends;
    let inbox = receiver.buffers(MESSAGES + 1, 64, Access::Local);
    receiver.receive_into(Receiver::Own(&passive), &inbox[1..]);
    let mut loser = receiver.queue_pair(3, OWN);
    receiver.receive_into(Receiver::Own(&loser), &inbox[..1]);
    receiver.verbs.dial(&mut loser, &sender.port(), &step(10)).unwrap();
    for _ in 0..MESSAGES {
        sender.request(&active, Operation::Send, Data::Inline(b"waits"));
        eventually("the send", || {
            (sender.verbs.poll(0, Channel::Main).unwrap() == 1).then_some(())
        });
    }
    receiver.verbs.halt(&mut loser, &step(50));
    drop(loser);
    let count = receiver.verbs.poll(0, Channel::Main).unwrap();
    (0..count).filter(|&index| receiver.verbs.completion(index).result == Ok(5)).count()
}

pub fn giving_up_a_dial_loses_no_completion(options: Options) {
    assert_eq!(messages_that_outlast_a_dial(&options), MESSAGES);
    let trusting = Options { lifted_quirks: vec!["flush"], ..options };
    assert_eq!(messages_that_outlast_a_dial(&trusting), 1);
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
