//! The causes for which a backup may be refused, as the history itself knows them.

use pgbase_testkit::Effect;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    ParentIsNoAncestor,
    SummariesWereLost,
    /// The server was restored from a later backup. Its summaries seldom reach back to the parent.
    ParentPredatesTheRestore,
    /// A server that was once restored has crashed since the parent, and then been restarted.
    CrashLooksLikeARestore,
    /// A promotion's checkpoint is slow, so the next backup learns of a truncation only once it runs.
    TruncationNearPromotion,
    DatabaseMovedMeanwhile,
    TemplateChangedMeanwhile,
    TablespaceCreatedMeanwhile,
    ServerCrashedMeanwhile,
    StandbyPromotedMeanwhile,
}

impl Cause {
    /// The commands among `effects`, which happened during a backup, that recovery cannot replay.
    pub fn among(effects: &[Effect]) -> Vec<Self> {
        let mut causes = Vec::new();
        for (index, effect) in effects.iter().enumerate() {
            match effect {
                Effect::MovedDatabase => causes.push(Self::DatabaseMovedMeanwhile),
                Effect::LinkedTablespace => causes.push(Self::TablespaceCreatedMeanwhile),
                Effect::CopiedFilesOf(template)
                    if effects[index..].contains(&Effect::Changed(template.clone())) =>
                {
                    causes.push(Self::TemplateChangedMeanwhile);
                }
                _ => {}
            }
        }
        causes
    }

    /// The one of `causes` that `message` names. Panics if there is none.
    #[track_caller]
    pub fn named_in(message: &str, causes: &[Self]) -> Self {
        let is_named = |cause: &&Self| cause.phrases().iter().any(|it| message.contains(it));
        match causes.iter().find(is_named) {
            Some(cause) => *cause,
            None => panic!("a refusal for none of the history's causes, {causes:?}:\n{message}"),
        }
    }

    fn phrases(self) -> &'static [&'static str] {
        match self {
            Self::ParentIsNoAncestor => {
                &["history", "manifest requires WAL", "WAL summaries", "after this one starts"]
            }
            Self::SummariesWereLost => &["WAL summaries"],
            Self::ParentPredatesTheRestore => &["backup_label.old", "restored from another backup"],
            Self::CrashLooksLikeARestore => &["was restored from another backup"],
            Self::TruncationNearPromotion => &["near a promotion", "written after a truncation"],
            Self::DatabaseMovedMeanwhile => &["was moved to another tablespace"],
            Self::TemplateChangedMeanwhile => &["and its template"],
            Self::TablespaceCreatedMeanwhile => &["a tablespace was created"],
            Self::ServerCrashedMeanwhile => &["connection"],
            Self::StandbyPromotedMeanwhile => &["promoted"],
        }
    }
}
