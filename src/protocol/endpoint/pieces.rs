//! Sending a message that is longer than the largest receive buffer.

use super::{stream::post_later, wire::piece::Piece, *};

/// The rest of a message whose first piece has been posted.
#[derive(Default)]
pub(super) struct Pieces(VecDeque<Vec<u8>>);

impl Pieces {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Takes a message if its first piece can be posted, and keeps a copy of those that cannot.
    #[inline(never)]
    pub fn send<F: Fabric>(
        &mut self,
        qps: &mut Qps<F>,
        btl: &mut Btl<F, impl Client>,
        (tag, parts): (u8, Parts<'_>),
    ) -> Posted {
        let number = btl.next_piece_number();
        let mut pieces = piece::cut((tag, number), parts, btl.config().max_message_bytes());
        let chained = qps.open(Role::FIRST).ok().map(Qp::start_chain);
        let mut post = |it: &Piece| post_piece(qps, btl, it.parts(), it.is_last);
        let first = pieces.next().as_ref().map_or(Ok(()), &mut post);
        if first.is_ok() {
            self.0.extend(pieces.skip_while(|it| post(it).is_ok()).map(|it| it.parts().concat()));
        }
        if let Some(qp) = chained.and_then(|id| qps.get(id)) {
            qp.end_chain(btl.rail(qp.id()));
        }
        first
    }

    pub fn post<F: Fabric>(&mut self, qps: &mut Qps<F>, btl: &mut Btl<F, impl Client>) -> Posted {
        while let Some(piece) = self.0.front() {
            post_piece(qps, btl, [piece, &[]], self.0.len() == 1)?;
            self.0.pop_front();
        }
        Ok(())
    }
}

fn post_piece<F: Fabric>(
    qps: &mut Qps<F>,
    btl: &mut Btl<F, impl Client>,
    parts: Parts<'_>,
    is_last: bool,
) -> Posted {
    post_later(qps, btl, (OWN_TAG, is_last.into(), parts))?;
    btl.counters().header_bytes += piece::HEAD_BYTES as u64;
    Ok(())
}
