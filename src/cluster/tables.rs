//! Opens the store, and loads the tables of the built-in parts from it.

use std::sync::Arc;

use super::{
    catalog::{stored::StoredCatalog, table::CatalogTable},
    config::{ConfigTable, StoredConfig},
    peering::state::{import_table::ImportTable, table::PeeringTable},
    store::replica::{Replica, Table},
};
use crate::{
    parts::store::Store,
    runtime::{error::Result, lifecycle::Lifecycle, watch::Freshness},
};

/// The replica of the store, and the built-in parts that are served from it.
pub(crate) struct StoredTables {
    pub(crate) replica: Arc<Replica>,
    pub(crate) catalog: Arc<StoredCatalog>,
    pub(super) config: Arc<StoredConfig>,
    pub(super) peerings: Arc<PeeringTable>,
    pub(crate) imports: Arc<ImportTable>,
}

impl StoredTables {
    /// Loads every table from `store`, and keeps the tables current while `lifecycle` runs.
    pub(crate) async fn open(store: Arc<dyn Store>, lifecycle: &Lifecycle) -> Result<Self> {
        let freshness = Arc::<Freshness>::default();
        let catalog = CatalogTable::new(&freshness);
        let config = ConfigTable::new(&freshness);
        let imports = Arc::<ImportTable>::default();
        let peerings = PeeringTable::new(&imports, &freshness, store.is_shared());
        let tables: Vec<Arc<dyn Table>> = vec![
            catalog.clone(),
            config.clone(),
            imports.clone(),
            peerings.clone(),
        ];
        let replica = Replica::open(store, tables, freshness, lifecycle).await?;
        Ok(Self {
            catalog: StoredCatalog::start(catalog, replica.clone(), lifecycle),
            config: Arc::new(StoredConfig {
                table: config,
                replica: replica.clone(),
            }),
            replica,
            peerings,
            imports,
        })
    }
}
