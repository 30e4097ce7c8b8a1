//! The flags that say which server to talk to.

use pgbase::{Config, Result};

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Connection")]
pub struct Args {
    /// Connection string or URI
    #[arg(short, long, value_name = "CONNSTR")]
    dbname: Option<String>,

    /// Server host or socket directory
    #[arg(short, long, value_name = "HOSTNAME")]
    host: Option<String>,

    /// Server port
    #[arg(short, long)]
    port: Option<String>,

    /// Connect as this user
    #[arg(short = 'U', long, value_name = "NAME")]
    username: Option<String>,
}

impl Args {
    pub fn config(&self) -> Result<Config> {
        let mut config: Config = self.dbname.as_deref().unwrap_or("").parse()?;
        for (keyword, value) in
            [("host", &self.host), ("port", &self.port), ("user", &self.username)]
        {
            if let Some(value) = value {
                config = config.set(keyword, value)?;
            }
        }
        Ok(config)
    }
}
