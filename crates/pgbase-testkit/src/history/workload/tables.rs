//! Changes to tables and their rows.

use super::{Workload, databases};
use crate::history::{Change, Effect, SqlClient};
use crate::wait_until;

/// The first tables of a database are never dropped, and get most of the changes.
const BUSY_TABLES: usize = 2;

impl Workload {
    pub(super) fn change_table(&mut self, client: &mut SqlClient, change: Change) {
        // Even a session that only reads may prune the catalogs.
        self.effects.push(Effect::Changed(client.database().into()));
        if change == Change::VacuumCatalog {
            return self.vacuum_catalog(client);
        }
        let Some(table) = self.pick_table(client, change) else {
            let (logged, rows) = (self.dice.chance(70), self.dice.below(self.scale / 6));
            return self.create_table(client, "", logged, rows);
        };
        let scattered = format!("id % {} = {}", 200 + self.dice.below(2000), self.dice.below(200));
        let rows = 500 + self.dice.below(self.scale / 4);
        let sql = match change {
            Change::Update => {
                let first = self.dice.below(next_id(client, &table));
                let run = format!("id BETWEEN {first} AND {}", first + self.dice.below(500));
                format!("UPDATE {table} SET version = version + 1 WHERE {scattered} OR {run}")
            }
            Change::Delete => format!("DELETE FROM {table} WHERE {scattered}"),
            Change::Insert => insert(&table, next_id(client, &table), rows),
            Change::Copy => self.load(client, &table, rows),
            Change::CopyFreeze => format!("TRUNCATE {table}; {} (FREEZE)", copy(&table, 1, rows)),
            Change::LockRows => {
                // A second lock from a subtransaction makes a multixact.
                let second = self.dice.pick(&["KEY SHARE", "SHARE", "UPDATE"]);
                let lock = format!("SELECT FROM {table} WHERE {scattered} FOR");
                format!("BEGIN; {lock} KEY SHARE; SAVEPOINT s; {lock} {second}; COMMIT")
            }
            Change::Abort => {
                let writes = [
                    self.load(client, &table, rows),
                    format!("UPDATE {table} SET version = -1 WHERE {scattered}"),
                    format!("DELETE FROM {table} WHERE {scattered}"),
                    format!("TRUNCATE {table}; {}", insert(&table, 1, rows)),
                ];
                format!("BEGIN; {}; ROLLBACK", self.dice.pick(&writes))
            }
            Change::Toast => format!(
                "UPDATE {table} SET note = (SELECT string_agg(md5(id || '.' || version || n), '') \
                 FROM generate_series(1, 300) n), version = version + 1 WHERE {scattered}"
            ),
            Change::Vacuum => return self.vacuum(client, &table, ""),
            Change::Freeze => return self.vacuum(client, &table, FREEZE),
            Change::Shrink | Change::ShrinkAndRegrow => {
                let percent = *self.dice.pick(&[15, 20, 25, 30, 35, 40]);
                self.shrink(client, &table, percent);
                if change == Change::Shrink {
                    return;
                }
                self.load(client, &table, rows)
            }
            Change::HalveAndCopy => {
                self.shrink(client, &table, 50);
                copy(&table, next_id(client, &table), 1500.max(self.scale / 8))
            }
            Change::Truncate => format!("TRUNCATE {table}; {}", insert(&table, 1, rows)),
            Change::Rewrite if self.dice.chance(50) => format!("VACUUM FULL {table}"),
            Change::Rewrite => format!("CLUSTER {table} USING {table}_pkey"),
            Change::AddColumn => {
                format!("ALTER TABLE {table} ADD {} int DEFAULT {rows}", self.name("column"))
            }
            Change::BuildIndex => self.index_command(client, &table),
            Change::DropTable => format!("DROP TABLE {table}"),
            Change::MoveTable => {
                let now = format!("(SELECT reltablespace FROM pg_class WHERE relname = '{table}')");
                let now = format!("coalesce(nullif({now}, 0), 1663)");
                let Some(space) = self.pick_tablespace_but(client, &now) else { return };
                format!("ALTER TABLE {table} SET TABLESPACE {space}")
            }
            Change::ToggleLogging => {
                let query =
                    format!("SELECT relpersistence FROM pg_class WHERE relname = '{table}'");
                let wanted = if client.text(&query) == "p" { "UNLOGGED" } else { "LOGGED" };
                format!("ALTER TABLE {table} SET {wanted}")
            }
            _ => unreachable!("{change:?} is not about one table"),
        };
        self.run(client, &sql);
    }

    /// The table to change, or none if one is to be created.
    fn pick_table(&mut self, client: &mut SqlClient, change: Change) -> Option<String> {
        let tables =
            client.rows("SELECT tablename FROM pg_tables WHERE schemaname = 'public' ORDER BY 1");
        // A new file is sent whole, so the first table keeps its own throughout.
        let (first, end) = match change {
            Change::CreateTable => return None,
            Change::HalveAndCopy => (0, 1),
            Change::MoveTable => (1, BUSY_TABLES),
            Change::Truncate | Change::CopyFreeze | Change::Rewrite => (1, tables.len()),
            Change::DropTable | Change::ToggleLogging => (BUSY_TABLES, tables.len()),
            _ if self.dice.chance(75) => (0, BUSY_TABLES),
            _ => (0, tables.len()),
        };
        let choices = tables.get(first..end.min(tables.len())).filter(|it| !it.is_empty())?;
        Some(self.dice.pick(choices).clone())
    }

    /// `place` is a `TABLESPACE` clause, or empty.
    pub(super) fn create_table(
        &mut self,
        client: &mut SqlClient,
        place: &str,
        logged: bool,
        rows: usize,
    ) {
        let (table, kind) = (self.name("table"), if logged { "TABLE" } else { "UNLOGGED TABLE" });
        let columns = format!(
            "id int PRIMARY KEY, version int DEFAULT 0, filler char(100) DEFAULT '{table}'"
        );
        self.run(client, &format!("CREATE {kind} {table} ({columns}, note text) {place}"));
        self.run(client, &insert(&table, 1, rows));
        self.run(client, &format!("VACUUM {FREEZE} {table}"));
    }

    fn load(&self, client: &mut SqlClient, table: &str, rows: usize) -> String {
        let first = next_id(client, table);
        if self.vacuumed.as_ref().is_some_and(|vacuumed| vacuumed.contains(table)) {
            return insert(table, first, rows);
        }
        copy(table, first, rows)
    }

    fn vacuum(&mut self, client: &mut SqlClient, table: &str, options: &str) {
        if let Some(vacuumed) = &mut self.vacuumed {
            vacuumed.insert(table.into());
        }
        self.effects.push(Effect::Vacuumed);
        self.run(client, &format!("VACUUM {options} {table}"));
    }

    fn shrink(&mut self, client: &mut SqlClient, table: &str, percent: usize) {
        let length = format!("SELECT pg_relation_size('{table}') / 8192");
        // By position, since updates move rows of any number to the end.
        let kept = client.number(&length) * (100 - percent) / 100;
        self.run(client, &format!("DELETE FROM {table} WHERE ctid >= '({kept},0)'"));
        // A query by a backup that is under way can keep the rows for a moment.
        wait_until("vacuum truncates the table", || {
            self.vacuum(client, table, FREEZE);
            client.number(&length) <= kept
        });
    }

    fn vacuum_catalog(&mut self, client: &mut SqlClient) {
        let catalog = *self.dice.pick(&["pg_class", "pg_attribute", "pg_depend", "pg_database"]);
        let options = *self.dice.pick(&[FREEZE, "FULL"]);
        self.vacuum(client, catalog, options);
    }

    fn index_command(&mut self, client: &mut SqlClient, table: &str) -> String {
        let index = format!("{table}_version");
        let manner = *self.dice.pick(&["", "CONCURRENTLY"]);
        if client.text(&format!("SELECT to_regclass('{index}') IS NULL")) == "t" {
            let place = match client.database() {
                "postgres" => {
                    format!("TABLESPACE {}", self.dice.pick(&databases::tablespaces(client)))
                }
                _ => String::new(),
            };
            format!("CREATE INDEX {manner} {index} ON {table} (version) {place}")
        } else if self.dice.chance(60) {
            format!("REINDEX INDEX {manner} {index}")
        } else {
            format!("DROP INDEX {manner} {index}")
        }
    }
}

const FREEZE: &str = "(FREEZE, INDEX_CLEANUP ON)";

fn next_id(client: &mut SqlClient, table: &str) -> usize {
    client.number(&format!("SELECT coalesce(max(id), 0) + 1 FROM {table}"))
}

fn insert(table: &str, first: usize, rows: usize) -> String {
    format!("INSERT INTO {table} (id) SELECT generate_series({first}, {})", first + rows - 1)
}

fn copy(table: &str, first: usize, rows: usize) -> String {
    format!("COPY {table} (id) FROM PROGRAM 'seq {first} {}'", first + rows - 1)
}
