//! `ALTER SUBSCRIPTION`.

use std::sync::Arc;

use wakeline_catalog::{Object, Subscription, TwoPhaseState};
use wakeline_sql::subscriptions::{Alteration, OptionList};
use wakeline_types::{Error, Result, SqlState};

use super::options::{Options, syntax_error};
use super::{Caller, check_conninfo, check_distinct};
use crate::apply::gid_prefix;

fn wrong_state(message: impl Into<String>) -> Error {
    Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
}

impl Caller<'_> {
    /// Returns whether the subscription exists.
    pub fn alter(&mut self, name: &str, alteration: &Alteration<'_>) -> Result<bool> {
        let Some(old) = self.lock(name)? else { return Ok(false) };
        let mut new = Subscription::clone(&old);
        let outcome = self.edit(&old, &mut new, alteration).and_then(|()| match new == *old {
            true => Ok(()),
            false => self.transaction.alter(Object::Subscription(Arc::new(new))),
        });
        self.subscriber.wake_supervisor(old.id);
        outcome.map(|()| true)
    }

    fn edit(
        &mut self,
        old: &Subscription,
        new: &mut Subscription,
        alteration: &Alteration<'_>,
    ) -> Result<()> {
        match *alteration {
            Alteration::Enable(true) if old.options.slot_name.is_none() => {
                return Err(wrong_state(
                    "cannot enable subscription that does not have a slot name",
                ));
            }
            Alteration::Enable(true) => new.enabled = true,
            Alteration::Enable(false) => {
                new.enabled = false;
                // Stop the workers now, because the next command may rely on that. In a transaction
                // block they run until the commit, because the block may be rolled back.
                if !self.in_block {
                    self.subscriber.stop_workers(old.id, &self.backend)?;
                }
            }
            Alteration::Connection(text) => {
                new.conninfo = check_conninfo(text).map(|()| text.to_owned())?
            }
            Alteration::Set(written) => self.set(old, new, written)?,
            Alteration::SetPublications(names, written) => {
                new.publications = check_distinct(names).map(|()| names.to_vec())?;
                self.follow_publications(new, written)?;
            }
            Alteration::AddPublications(names, written) => {
                check_distinct(names)?;
                if let Some(name) = names.iter().find(|name| old.publications.contains(name)) {
                    let message = format!(
                        "publication \"{name}\" is already in subscription \"{}\"",
                        old.name
                    );
                    return Err(Error::new(SqlState::DUPLICATE_OBJECT, message));
                }
                new.publications.extend_from_slice(names);
                self.follow_publications(new, written)?;
            }
            Alteration::DropPublications(names, written) => {
                check_distinct(names)?;
                let invalid =
                    |message| Err(Error::new(SqlState::INVALID_OBJECT_DEFINITION, message));
                if let Some(name) = names.iter().find(|name| !old.publications.contains(name)) {
                    return invalid(format!(
                        "publication \"{name}\" is not in subscription \"{}\"",
                        old.name
                    ));
                }
                new.publications.retain(|name| !names.contains(name));
                if new.publications.is_empty() {
                    return invalid("cannot drop all the publications from a subscription".into());
                }
                self.follow_publications(new, written)?;
            }
            Alteration::Refresh(written) => {
                let copy_data = Options::read(written, |options| options.flag("copy_data"))?;
                self.refresh_now(new, copy_data, "ALTER SUBSCRIPTION ... REFRESH")?;
            }
            Alteration::Skip(written) => {
                let given = Options::read(written, Options::position)?;
                new.skip = given.ok_or_else(|| syntax_error("SKIP requires the option lsn"))?;
                let progress = self.subscriber.engine.log().origin_progress(old.origin);
                if let (Some(skip), Some(progress)) = (new.skip, progress)
                    && skip < progress.remote
                {
                    let message = format!(
                        "skip WAL location (LSN {skip}) must be greater than origin LSN {}",
                        progress.remote
                    );
                    return Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message));
                }
            }
            Alteration::Rename(name) => new.name = name.to_owned(),
            Alteration::Owner(owner) => new.owner = owner,
        }
        Ok(())
    }

    fn set(
        &mut self,
        old: &Subscription,
        new: &mut Subscription,
        written: &OptionList,
    ) -> Result<()> {
        Options::read(written, |options| options.change(&mut new.options))?;
        if new.options.relay && (new.options.makes_tables() || new.options.sequences) {
            return Err(Error::unsupported("create_tables, ddl or sequences for a relay"));
        }
        if new.enabled && new.options.slot_name.is_none() {
            return Err(wrong_state("cannot set slot_name = NONE for enabled subscription"));
        }
        let is_given = |option: &str| written.iter().any(|(name, _)| name == option);
        let ends_two_phase =
            is_given("two_phase") && new.options.two_phase == TwoPhaseState::Disabled;
        for (option, alters_slot) in [("two_phase", ends_two_phase), ("failover", true)] {
            if is_given(option) && old.enabled {
                return Err(wrong_state(format!(
                    "cannot set option \"{option}\" for enabled subscription"
                )));
            }
            if is_given(option) && alters_slot {
                if new.options.slot_name.is_none() {
                    return Err(wrong_state(format!(
                        "cannot set option \"{option}\" for a subscription that does not have a slot name"
                    )));
                }
                self.require_no_block(&format!("ALTER SUBSCRIPTION ... SET ({option})"))?;
            }
        }
        let failover = new.options.failover.filter(|_| is_given("failover"));
        let ends_two_phase = ends_two_phase && old.options.two_phase == TwoPhaseState::Enabled;
        let Some(slot) =
            new.options.slot_name.as_deref().filter(|_| ends_two_phase || failover.is_some())
        else {
            return Ok(());
        };
        // If a transaction block has only just disabled the subscription, its workers may still
        // run.
        self.subscriber.stop_workers(old.id, &self.backend)?;
        let prefix = gid_prefix(old.id);
        let prepared = self.subscriber.engine.log().prepared_transactions();
        if ends_two_phase && prepared.iter().any(|each| each.gid.starts_with(&prefix)) {
            return Err(wrong_state(
                "cannot disable \"two_phase\" when prepared transactions exist",
            )
            .hint("Resolve these transactions and try again."));
        }
        let mut publisher = self.connect(new)?;
        if ends_two_phase {
            publisher.end_two_phase(slot)?;
        }
        failover.map_or(Ok(()), |failover| publisher.set_failover(slot, failover))
    }

    fn follow_publications(
        &mut self,
        subscription: &Subscription,
        written: &OptionList,
    ) -> Result<()> {
        let (refresh, copy_data) = Options::read(written, |options| {
            Ok((options.flag("refresh")?, options.flag("copy_data")?))
        })?;
        match refresh {
            Some(false) => Ok(()),
            _ => self.refresh_now(subscription, copy_data, "ALTER SUBSCRIPTION with refresh"),
        }
    }

    fn refresh_now(
        &mut self,
        subscription: &Subscription,
        copy_data: Option<bool>,
        command: &str,
    ) -> Result<()> {
        let copy_data = copy_data.unwrap_or(true);
        if !subscription.enabled {
            return Err(wrong_state(format!(
                "{command} is not allowed for disabled subscriptions"
            )));
        }
        // A copy would miss a transaction that is prepared during the copy and committed after it.
        if copy_data && subscription.options.two_phase == TwoPhaseState::Enabled {
            return Err(wrong_state(format!(
                "{command} and copy_data is not allowed when two_phase is enabled"
            ))
            .hint("Use copy_data = false, or turn two_phase off meanwhile."));
        }
        self.require_no_block(command)?;
        self.refresh(&mut self.connect(subscription)?, subscription, copy_data)
    }
}
