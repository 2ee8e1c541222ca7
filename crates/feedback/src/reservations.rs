//! Feedback that expects a reply. A standby adds a `catalog_xmin` to its holds, and then asks the
//! primary to confirm it. Every feedback message carries the newest unanswered ticket, so the
//! request survives a lost connection.

use wakeline_types::{CommitNo, Lsn};

/// The number of a request within one process. The answer to a request also answers all earlier
/// ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(pub u64);

/// The primary's guarantee that no horizon logged after `position` passes `catalog_xmin`, unless an
/// earlier horizon already had.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    pub catalog_xmin: CommitNo,
    pub position: Lsn,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    Granted(Grant),
    /// Some standby between this node and the primary sends no feedback.
    Refused,
}

#[derive(Debug, Default)]
pub struct Reservations {
    asked: Ticket,
    answered: Option<(Ticket, Answer)>,
}

impl Reservations {
    pub fn ask(&mut self) -> Ticket {
        self.asked.0 += 1;
        self.asked
    }

    /// The newest unanswered ticket. Read it before the holds that are sent with it, so that they
    /// include the hold that it asks about.
    pub fn pending(&self) -> Option<Ticket> {
        Some(self.asked).filter(|asked| asked.0 > 0 && self.answer(*asked).is_none())
    }

    /// Records an answer. A stale answer, or one to a ticket that was never issued, is ignored.
    pub fn settle(&mut self, ticket: Ticket, answer: Answer) {
        if ticket <= self.asked && self.answer(ticket).is_none() {
            self.answered = Some((ticket, answer));
        }
    }

    pub fn answer(&self, ticket: Ticket) -> Option<Answer> {
        self.answered.filter(|(answered, _)| *answered >= ticket).map(|(_, answer)| answer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_settles_earlier_requests_and_no_later_one() {
        let mut reservations = Reservations::default();
        assert_eq!(reservations.pending(), None);
        let [first, second, third] = [(); 3].map(|()| reservations.ask());
        let granted = Answer::Granted(Grant { catalog_xmin: CommitNo(7), position: Lsn(9) });
        reservations.settle(second, granted);
        reservations.settle(first, Answer::Refused);
        reservations.settle(Ticket(99), Answer::Refused);
        assert_eq!(
            [first, second, third].map(|each| reservations.answer(each)),
            [Some(granted), Some(granted), None]
        );
        assert_eq!(reservations.pending(), Some(third));
    }
}
