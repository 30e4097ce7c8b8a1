//! Changes to databases and tablespaces.

use super::Workload;
use crate::Cluster;
use crate::history::{Change, Effect, SqlClient};

/// Each database adds 300 files to every backup, so there are no more than this beside `postgres`
/// and `template0`.
const MOST_OTHERS: usize = 2;

/// The databases that may be changed, copied, moved and dropped. `postgres` is not among them,
/// since a backup may have a session there.
pub(super) fn others(client: &mut SqlClient) -> Vec<String> {
    client.rows(
        "SELECT datname FROM pg_database WHERE datallowconn AND datname <> 'postgres' ORDER BY 1",
    )
}

pub(super) fn tablespaces(client: &mut SqlClient) -> Vec<String> {
    client.rows("SELECT spcname FROM pg_tablespace WHERE spcname <> 'pg_global' ORDER BY 1")
}

impl Workload {
    pub(super) fn create_database(&mut self, cluster: &Cluster, client: &mut SqlClient) {
        self.make_room(client);
        let mut templates = others(client);
        templates.push("template0".into());
        let template = self.dice.pick(&templates);
        let name = self.copy_database(cluster, client, template, "");
        self.create_table(&mut SqlClient::connect(cluster, &name), "", true, self.scale / 10);
    }

    pub(super) fn outlive_template(&mut self, cluster: &Cluster, client: &mut SqlClient) {
        self.make_room(client);
        let Some(template) = self.pick_database(client) else {
            return self.create_database(cluster, client);
        };
        self.copy_database(cluster, client, &template, "");
        if self.dice.chance(40) {
            return self.drop_database(client, &template);
        }
        let change = *self.dice.pick(&[Change::Update, Change::Shrink, Change::CreateTable]);
        self.change_table(&mut SqlClient::connect(cluster, &template), change);
    }

    pub(super) fn replace_database(&mut self, cluster: &Cluster, client: &mut SqlClient) {
        let Some(old) = self.pick_database(client) else { return };
        let oid = client.number(&format!("SELECT oid FROM pg_database WHERE datname = '{old}'"));
        self.drop_database(client, &old);
        let mut option = String::new();
        if cluster.postgres().major() >= 15 && oid >= 16384 {
            option = format!("OID {oid}");
        }
        self.copy_database(cluster, client, "template0", &option);
    }

    pub(super) fn drop_any_database(&mut self, client: &mut SqlClient) {
        if let Some(name) = self.pick_database(client) {
            self.drop_database(client, &name);
        }
    }

    pub(super) fn move_database(&mut self, client: &mut SqlClient) {
        let Some(name) = self.pick_database(client) else { return };
        let now = format!("(SELECT dattablespace FROM pg_database WHERE datname = '{name}')");
        let Some(space) = self.pick_tablespace_but(client, &now) else { return };
        self.effects.push(Effect::MovedDatabase);
        self.run(client, &format!("ALTER DATABASE {name} SET TABLESPACE {space}"));
    }

    pub(super) fn create_tablespace(&mut self, cluster: &Cluster, client: &mut SqlClient) {
        let name = self.name("space");
        self.steps.note(format!("  CREATE TABLESPACE {name}"));
        self.effects.push(Effect::LinkedTablespace);
        cluster.create_tablespace(&name);
        self.furnish_tablespace(client, &name);
    }

    pub(super) fn create_in_place_tablespace(&mut self, client: &mut SqlClient) {
        let name = self.name("space");
        self.run(client, &format!("CREATE TABLESPACE {name} LOCATION ''"));
        self.furnish_tablespace(client, &name);
    }

    pub(super) fn drop_tablespace(&mut self, client: &mut SqlClient) {
        let Some(space) = self.pick_tablespace_but(client, "1663") else { return };
        for database in client.rows(&format!(
            "SELECT datname FROM pg_database JOIN pg_tablespace t ON t.oid = dattablespace
             WHERE spcname = '{space}' ORDER BY 1"
        )) {
            self.drop_database(client, &database);
        }
        for kind in ["TABLE", "INDEX"] {
            let sql = format!("ALTER {kind} ALL IN TABLESPACE {space} SET TABLESPACE pg_default");
            self.run(client, &sql);
        }
        self.run(client, &format!("DROP TABLESPACE {space}"));
    }

    /// Any tablespace but the one whose OID this SQL expression gives.
    pub(super) fn pick_tablespace_but(
        &mut self,
        client: &mut SqlClient,
        oid: &str,
    ) -> Option<String> {
        let choices = client.rows(&format!(
            "SELECT spcname FROM pg_tablespace WHERE spcname <> 'pg_global' AND oid <> {oid}
             ORDER BY 1"
        ));
        (!choices.is_empty()).then(|| self.dice.pick(&choices).clone())
    }

    fn pick_database(&mut self, client: &mut SqlClient) -> Option<String> {
        let choices = others(client);
        (!choices.is_empty()).then(|| self.dice.pick(&choices).clone())
    }

    fn furnish_tablespace(&mut self, client: &mut SqlClient, name: &str) {
        for logged in [true, false] {
            self.create_table(client, &format!("TABLESPACE {name}"), logged, self.scale / 30);
        }
    }

    fn make_room(&mut self, client: &mut SqlClient) {
        if others(client).len() >= MOST_OTHERS {
            self.drop_any_database(client);
        }
    }

    /// Returns the new database's name.
    fn copy_database(
        &mut self,
        cluster: &Cluster,
        client: &mut SqlClient,
        template: &str,
        option: &str,
    ) -> String {
        let name = self.name("database");
        let space = self.dice.pick(&tablespaces(client)).clone();
        // Before PostgreSQL 15 the files are always copied.
        let strategy = match cluster.postgres().major() {
            ..15 => "",
            _ => *self.dice.pick(&["STRATEGY wal_log", "STRATEGY file_copy"]),
        };
        let options = format!("TEMPLATE {template} TABLESPACE {space} {strategy} {option}");
        self.run(client, &format!("CREATE DATABASE {name} {options}"));
        if !strategy.contains("wal_log") {
            self.effects.push(Effect::CopiedFilesOf(template.into()));
        }
        name
    }

    fn drop_database(&mut self, client: &mut SqlClient, name: &str) {
        if name == "template1" {
            self.run(client, "ALTER DATABASE template1 IS_TEMPLATE false");
        }
        self.effects.push(Effect::Changed(name.into()));
        self.run(client, &format!("DROP DATABASE {name}"));
    }
}
