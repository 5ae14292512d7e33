//! Access control: who a client is, and what it may do.
//!
//! Every client holds an [`Account`], whose [`User`] is replaced whole, under the execution lock.
//! So a change applies from each client's next command, and a client that may do anything pays for
//! reading one flag. Until it authenticates, a client holds an account that allows nothing.

mod check;
mod commands;
mod denial;
pub mod file;
mod foreign;
mod log;
pub mod rewrite;
mod selector;
mod user;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{Mutex, RwLock};

pub use self::check::{authenticate, check, check_blocked, permits};
pub use self::commands::commands_in;
pub use self::denial::Occasion;
use self::log::Log;
pub use self::selector::Selector;
pub use self::user::{Mistake, User, check_name, hex};
use crate::settings::Settings;
use crate::state::command::Context;
use crate::sys::endpoints::Endpoints;

pub const DEFAULT: &[u8] = b"default";

/// The error for a client that protected mode refuses. Clients recognise it by its first words.
pub const PROTECTED_MODE_REFUSAL: &str = "DENIED Redis is running in protected mode: the default \
    user has no password, so only clients on the server's own machine may connect. Set \
    'requirepass' there, or 'protected-mode no' if everyone on the network can be trusted.";

pub type Users = BTreeMap<Vec<u8>, User>;

pub struct Account {
    pub name: Vec<u8>,
    user: RwLock<Arc<User>>,
    is_unrestricted: AtomicBool,
    /// Whether this is the account of clients that have not authenticated.
    is_anonymous: bool,
}

impl Account {
    fn new(name: &[u8], user: User) -> Self {
        let is_unrestricted = AtomicBool::new(user.is_unrestricted());
        Self {
            name: name.to_vec(),
            user: RwLock::new(user.into()),
            is_unrestricted,
            is_anonymous: false,
        }
    }

    /// An account for commands that come from no client. Nobody can log in to it.
    pub fn unrestricted() -> Arc<Self> {
        Arc::new(Self::new(DEFAULT, User::unrestricted("")))
    }

    #[inline]
    pub fn is_unrestricted(&self) -> bool {
        self.is_unrestricted.load(Relaxed)
    }

    pub fn user(&self) -> Arc<User> {
        self.user.read().clone()
    }

    fn replace(&self, user: Arc<User>) -> Arc<User> {
        self.is_unrestricted.store(user.is_unrestricted(), Relaxed);
        std::mem::replace(&mut self.user.write(), user)
    }
}

pub struct Acl {
    accounts: RwLock<BTreeMap<Vec<u8>, Arc<Account>>>,
    /// The default user's account. It is also in `accounts`, and is never deleted.
    default: Arc<Account>,
    anonymous: Arc<Account>,
    pub log: Mutex<Log>,
}

impl Acl {
    pub fn new(users: Users) -> Self {
        let open =
            |(name, user): (Vec<u8>, User)| (name.clone(), Arc::new(Account::new(&name, user)));
        let mut accounts: BTreeMap<_, _> = users.into_iter().map(open).collect();
        let nobody = || Account::new(DEFAULT, User::new(false));
        Self {
            default: accounts.entry(DEFAULT.to_vec()).or_insert_with(|| nobody().into()).clone(),
            accounts: RwLock::new(accounts),
            anonymous: Arc::new(Account { is_anonymous: true, ..nobody() }),
            log: Mutex::default(),
        }
    }

    pub fn default_user(&self) -> Arc<User> {
        self.default.user()
    }

    pub fn user(&self, name: &[u8]) -> Option<Arc<User>> {
        self.accounts.read().get(name).map(|account| account.user())
    }

    /// The accounts, in the order of their names.
    pub fn accounts(&self) -> Vec<Arc<Account>> {
        self.accounts.read().values().cloned().collect()
    }

    pub fn users(&self) -> Users {
        self.accounts().iter().map(|it| (it.name.clone(), User::clone(&it.user()))).collect()
    }

    /// The account that a new connection starts with.
    pub fn first_account(&self) -> Arc<Account> {
        if self.default_user().is_open() { &self.default } else { &self.anonymous }.clone()
    }

    /// Whether the holder of `account` has to authenticate before anything else. As in Redis, no
    /// client has to while the default user needs no password, even one that connected earlier.
    #[inline]
    pub fn must_authenticate(&self, account: &Account) -> bool {
        account.is_anonymous && !self.default_user().is_open()
    }

    /// Whose permissions apply to the holder of `account`, or `None` if it must authenticate.
    fn user_for(&self, account: &Account) -> Option<Arc<User>> {
        if account.is_anonymous {
            return Some(self.default_user()).filter(|default| default.is_open());
        }
        Some(account.user())
    }

    /// Protected mode: without a password, the server is for its own machine only.
    pub fn admits(&self, endpoints: &Endpoints, settings: &Settings) -> bool {
        !settings.protected_mode || endpoints.is_local() || !self.default_user().needs_no_password()
    }

    fn list(&self, account: &Arc<Account>, is_listed: bool) {
        let accounts = &mut *self.accounts.write();
        if is_listed {
            accounts.insert(account.name.clone(), account.clone());
        } else {
            accounts.remove(&account.name);
        }
    }
}

/// Defines users, or with `None` deletes them. Once the command commits, the clients of deleted
/// users are disconnected, and so are subscribers of channels that they may no longer hear.
pub fn change(context: &mut Context<'_, '_>, changes: BTreeMap<Vec<u8>, Option<User>>) {
    let server = context.server;
    let mut deleted = Vec::new();
    let mut with_new_channels = BTreeMap::new();
    for (name, user) in changes {
        let known = server.acl.accounts.read().get(&name).cloned();
        let was_listed = known.is_some();
        let is_listed = user.is_some();
        let account = known.unwrap_or_else(|| Account::new(&name, User::new(false)).into());
        let new = Arc::new(user.unwrap_or_else(|| User::new(false)));
        let old = account.replace(new.clone());
        server.acl.list(&account, is_listed);
        if !is_listed {
            deleted.push(name);
        } else if was_listed && !new.has_same_channels(&old) {
            with_new_channels.insert(name, new);
        }
        context.on_rollback(move |context| {
            account.replace(old);
            context.server.acl.list(&account, was_listed);
        });
    }

    let mut leaving = BTreeMap::new();
    if !deleted.is_empty() {
        let clients = server.clients.lock();
        let orphans =
            clients.values().filter(|it| deleted.binary_search(&it.account().name).is_ok());
        leaving.extend(orphans.map(|mailbox| (mailbox.id, mailbox.clone())));
    }
    if !with_new_channels.is_empty() {
        server.channels.each_subscription(|topic, channel, mailbox| {
            let user = with_new_channels.get(&mailbox.account().name);
            if user.is_some_and(|user| !user.allows_channel(topic, channel)) {
                leaving.insert(mailbox.id, mailbox.clone());
            }
        });
    }
    context.client.disconnect_on_commit(leaving.into_values().collect());
}

/// Makes `password` the default user's only one, as a new value of `requirepass` does.
pub fn set_default_password(context: &mut Context<'_, '_>, password: &str) {
    let user = User::clone(&context.server.acl.default_user()).with_password(password);
    change(context, [(DEFAULT.to_vec(), Some(user))].into());
}
