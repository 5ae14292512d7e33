//! What the server remembers about one connection.

use std::sync::Arc;

use crate::acl::Account;
use crate::channels::Subscriptions;
use crate::command::{Context, Queue, Undo};
use crate::mailbox::{Letter, Mailbox};
use crate::server::Server;
use crate::tracking::Caching;
use crate::watches::Watched;

pub struct Client {
    pub mailbox: Arc<Mailbox>,
    /// The same as the mailbox's, but read without a lock.
    pub account: Arc<Account>,
    pub name: Option<Vec<u8>>,
    /// No further request is run, and the connection closes once its replies are sent.
    pub is_closing: bool,
    /// Present from `MULTI` to `EXEC`.
    pub queue: Option<Queue>,
    pub watched: Option<Watched>,
    pub subscriptions: Subscriptions,
    pub caching: Caching,
    /// What the current command has published. It is posted when that commits. Each message has
    /// the length that the list of changes had, to keep its place among the notifications.
    pub outbox: Vec<(Arc<Mailbox>, Letter, usize)>,
    /// Present while commands run inside another.
    pub undo: Option<Vec<Undo>>,
}

impl Client {
    pub fn new(mailbox: Arc<Mailbox>) -> Self {
        Self {
            account: mailbox.account(),
            mailbox,
            name: None,
            is_closing: false,
            queue: None,
            watched: None,
            subscriptions: Subscriptions::default(),
            caching: Caching::default(),
            outbox: Vec::new(),
            undo: None,
        }
    }

    pub fn id(&self) -> u64 {
        self.mailbox.id
    }

    /// Returns the account that the client had.
    pub fn log_in(&mut self, account: Arc<Account>) -> Arc<Account> {
        self.mailbox.set_account(account.clone());
        std::mem::replace(&mut self.account, account)
    }

    /// Whether the current command runs inside another, such as `EXEC`.
    pub fn is_nested(&self) -> bool {
        self.undo.is_some()
    }

    /// See [`Context::on_rollback`].
    pub fn on_rollback(&mut self, undo: impl FnOnce(&mut Context<'_, '_>) + Send + 'static) {
        if let Some(steps) = &mut self.undo {
            steps.push(Box::new(undo));
        }
    }

    /// Follows each request. `CLIENT CACHING` holds for the next one, other than `CLIENT`, or until
    /// the end of a transaction.
    #[inline]
    pub fn end_request(&mut self, command: &str) {
        if self.caching.is_excepted && self.queue.is_none() && !command.starts_with("client|") {
            self.caching.is_excepted = false;
        }
    }

    pub fn end_transaction(&mut self, server: &Server) {
        self.queue = None;
        server.watches.unwatch(self);
    }

    /// Ends all that the server keeps on the client's behalf.
    pub fn reset(&mut self, server: &Server) {
        self.name = None;
        self.end_transaction(server);
        server.channels.unsubscribe_all(self);
        server.tracking.set(self, None);
    }
}
