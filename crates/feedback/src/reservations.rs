//! Feedback with a reply. A standby first puts a `catalog_xmin` among its holds, and then asks.
//! The newest open ticket rides in every feedback message, so a lost connection only repeats it.

use wakeline_types::{CommitNo, Lsn};

/// Numbers the requests of one process. An answer also settles every earlier one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(pub u64);

/// No horizon logged after `position` passes `catalog_xmin`, unless an earlier one already had.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    pub catalog_xmin: CommitNo,
    pub position: Lsn,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    Granted(Grant),
    /// A standby on the way to the primary sends no feedback.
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

    /// Read this before the holds that it travels with, so that they cover it.
    pub fn pending(&self) -> Option<Ticket> {
        Some(self.asked).filter(|asked| asked.0 > 0 && self.answer(*asked).is_none())
    }

    /// Stale answers, and answers to what was never asked, are dropped.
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
