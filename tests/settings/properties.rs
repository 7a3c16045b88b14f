//! Whatever is typed, settings are either refused by name or within the transport's ranges.

use mca_btl_verbs::protocol::config::{MAX_QUEUE_DEPTH, MAX_QUEUES, MESSAGE_BYTES_RANGE, Sharing};
use mca_btl_verbs::settings::{PARAMETERS, parse_receive_queues, receive_queues_text};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{accepted, resolve};

const QUEUE_LIST: &str = "([PSX],[1-9][0-9]{1,3}k?(,[0-9]{0,3}){0,3}:){1,4}";

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn an_accepted_queue_list_is_in_range_and_reads_back(text in QUEUE_LIST) {
        if let Ok(queues) = parse_receive_queues(&text) {
            prop_assert!((1..=MAX_QUEUES).contains(&queues.len()));
            prop_assert!(queues.is_sorted_by(|a, b| a.message_bytes < b.message_bytes));
            for queue in &queues {
                prop_assert!(MESSAGE_BYTES_RANGE.contains(&queue.message_bytes));
                prop_assert!((1..=MAX_QUEUE_DEPTH).contains(&queue.depth));
                prop_assert!((1..=queue.depth).contains(&queue.refill_batch));
                match queue.sharing {
                    Sharing::PerPeer { window, .. } => prop_assert!(window > 0),
                    Sharing::Shared { max_sends, initial } => {
                        prop_assert!(max_sends > 0 && (1..=queue.depth).contains(&initial));
                    }
                }
            }
            prop_assert_eq!(parse_receive_queues(&receive_queues_text(&queues)), Ok(queues));
        }
    }

    #[test]
    fn every_message_that_ob1_may_send_fits_a_queue(
        eager in prop::option::of(0..70_000),
        send in prop::option::of(0..70_000),
        largest in prop::option::of(32..140_000),
    ) {
        let pairs = [
            eager.map(|bytes| format!("verbs_eager_limit={bytes}")),
            send.map(|bytes| format!("verbs_max_send_size={bytes}")),
            largest.map(|bytes| format!("verbs_receive_queues=S,{bytes},8")),
        ];
        match resolve(&pairs.iter().flatten().map(String::as_str).collect::<Vec<_>>()) {
            Ok(settings) => {
                let module = settings.module;
                let room = settings.transport.queues[0].message_bytes;
                prop_assert!([96, module.eager_limit, module.max_send_size, room].is_sorted());
            }
            Err(_) => prop_assert!(largest.is_some() && largest < eager.max(send).max(Some(128))),
        }
    }

    #[test]
    fn a_size_means_the_same_in_every_spelling(kib in 4..1_000_000usize) {
        let bytes = kib << 10;
        for text in [format!("{bytes}"), format!("{kib}k"), format!("{bytes:#x}")] {
            let settings = accepted(&[&format!("verbs_send_pool_size={text}")]);
            prop_assert_eq!(settings.transport.send_pool_bytes, bytes);
        }
    }

    #[test]
    fn any_text_is_accepted_or_refused_by_name(
        index in 0..PARAMETERS.len(),
        text in "\\PC{0,12}|[-+0-9xkmgeS.,:/ \"'#]{0,12}",
    ) {
        let name = PARAMETERS[index].name;
        if let Err(error) = resolve(&[&format!("verbs_{name}={text}")]) {
            let start = format!("btl_verbs_{name} = ");
            prop_assert!(error.to_string().starts_with(&start));
        }
    }
}
