//! One backup in a history, from the choice of its parent to the judging of its restore.

use std::rc::Rc;

use pgbase_testkit::Contents;

use super::super::backups::{Attempt, Reader};
use super::super::hold::{Hold, Outcome};
use super::super::refusal::Cause;
use super::super::restores::{Method, Restore};
use super::{Backup, Server, Story};

impl Story<'_> {
    pub(super) fn newest_ancestor(&self) -> Option<Rc<Backup>> {
        self.backups.iter().rfind(|it| self.past.contains(&it.number)).cloned()
    }

    pub(super) fn choose_parent(&mut self) -> Option<Rc<Backup>> {
        if self.backups.is_empty() || !self.has_incrementals() {
            return None;
        }
        match self.dice.below(10) {
            0 => None,
            1..4 => Some(Rc::clone(self.dice.pick(&self.backups))),
            _ => self.newest_ancestor(),
        }
    }

    /// Takes a backup, and restores it unless it is refused for a cause.
    pub(super) fn back_up(&mut self, parent: Option<Rc<Backup>>) {
        let number = self.attempts;
        self.attempts += 1;
        let from_standby = self.standby.is_some() && self.dice.chance(65);
        let source = self.standby.as_ref().filter(|_| from_standby).unwrap_or(&self.primary);
        if from_standby {
            source.settle_with(&self.primary);
        }
        let mut causes = Vec::new();
        if let Some(parent) = &parent {
            match self.past.iter().position(|number| *number == parent.number) {
                None => causes.push(Cause::ParentIsNoAncestor),
                Some(place) if place < source.unsummarized => {
                    causes.push(Cause::SummariesWereLost);
                    if source.was_restored() {
                        causes.push(Cause::ParentPredatesTheRestore);
                    }
                }
                Some(place) if place < source.before_forgotten_crash && source.was_restored() => {
                    causes.push(Cause::CrashLooksLikeARestore);
                }
                Some(_) => {}
            }
        }
        let attempt = Attempt::choose(&mut self.dice, source, parent);
        let was_vacuumed = attempt.parent.as_ref().is_some_and(|it| it.number < self.before_vacuum);
        if self.is_newly_promoted && was_vacuumed && attempt.reader == Reader::Server {
            causes.push(Cause::TruncationNearPromotion);
        }
        self.announce(number, &attempt, from_standby);
        self.past.push(number);

        let hold = self.dice.chance(55).then(|| {
            let files = source.files_to_hold_at();
            let file = self.dice.pick(&files);
            self.steps.note(format!("  to be held at {}", file.display()));
            Hold::new(source, file)
        });
        let mut running = attempt.launch(source, &self.steps);
        let outcome = hold.map(|it| it.during(&mut running, || self.meddle(from_standby)));
        let count = |kind| self.tally.count("backups, by changes meanwhile", kind);
        match outcome {
            None | Some(Outcome::NeverHeld) => count("none"),
            Some(Outcome::Held(more)) => {
                count("some");
                causes.extend(more);
            }
            Some(Outcome::Escaped) => return count("an unknown part, so it was not judged"),
        }

        let (status, said) = running.finish();
        self.steps.note(format!("end of backup {number}, {status}: {said}"));
        if !status.success() {
            self.tally.count("refused", format!("{:?}", Cause::named_in(&said, &causes)));
            assert!(!attempt.directory().exists(), "a refused backup has left files");
            return;
        }
        self.is_newly_promoted = false;
        let contents = Contents::of(&self.primary.cluster);
        let mut backup = attempt.keep(self.past.clone(), contents, &self.steps);
        // Combine has the labels of the whole chain, and so may know more than the backup could.
        if causes.contains(&Cause::ParentIsNoAncestor)
            && let Some(said) = backup.refusal_by_combine(&self.steps)
        {
            let cause = Cause::named_in(&said, &[Cause::ParentIsNoAncestor]);
            return self.tally.count("refused", format!("{cause:?}, by combine"));
        }
        if backup.parent.is_some() && self.dice.chance(15) {
            self.happens("a combined backup replaces its chain");
            backup = backup.combined(&self.steps);
        }
        let on_new_timeline = self.dice.chance(25);
        self.restore(&backup, on_new_timeline);
        self.backups.push(Rc::new(backup));
    }

    fn announce(&self, number: usize, attempt: &Attempt, from_standby: bool) {
        let server = if from_standby { "standby" } else { "primary" };
        let reader = format!("{:?}", attempt.reader).to_lowercase();
        let (extent, parent) = match &attempt.parent {
            Some(parent) => ("incremental", format!(" on backup {}", parent.number)),
            None => ("full", String::new()),
        };
        self.steps.note(format!("backup {number} of the {server}, {reader}, {extent}{parent}"));
        let count = |heading, kind: &str| self.tally.count(heading, kind);
        count("backups, by kind", &format!("{extent}, {reader}, of a {server}"));
        count("backups, by format", &format!("{:?}", attempt.format));
        count("backups, by compression", attempt.compression);
        count("backups, by WAL method", attempt.wal_method);
    }

    /// What happens while a backup is held. Returns the causes that this gives for refusing it.
    pub(super) fn meddle(&mut self, from_standby: bool) -> Vec<Cause> {
        self.steps.note("meanwhile");
        let mut effects = self.change_a_few_things();
        effects.extend(self.change_a_few_things());
        let mut causes = Cause::among(&effects);
        let is_interrupted = self.dice.chance(8);
        if from_standby {
            self.standby.as_ref().unwrap().settle_with(&self.primary);
        }
        if is_interrupted && from_standby {
            self.promote(false);
            causes.push(Cause::StandbyPromotedMeanwhile);
        } else if is_interrupted {
            self.crash();
            causes.push(Cause::ServerCrashedMeanwhile);
        }
        causes
    }

    pub(super) fn restore(&mut self, backup: &Backup, on_new_timeline: bool) -> Server {
        let method = Method::choose(&mut self.dice, backup);
        let server = Restore::new(backup, method, &self.steps).boot(self.postgres, on_new_timeline);
        self.tally.count("restores that booted with the source's rows", format!("{method:?}"));
        server
    }
}
