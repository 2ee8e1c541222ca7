//! The statements that define subscriptions.

/// The name of each option, with its value if one was given.
pub type SubscriptionOptions = Vec<(String, Option<String>)>;

#[derive(Debug)]
pub struct SubscriptionStatement {
    pub name: String,
    pub action: SubscriptionAction,
    pub publications: Vec<String>,
    pub options: SubscriptionOptions,
}

#[derive(Debug)]
pub enum SubscriptionAction {
    Create { conninfo: String },
    Drop { if_exists: bool },
    Enable(bool),
    Connection(String),
    Set,
    SetPublications,
    AddPublications,
    DropPublications,
    Refresh,
    Skip,
    Rename(String),
    Owner(super::RoleName),
}
