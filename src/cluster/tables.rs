//! The built-in parts, loaded from the store.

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

pub(crate) struct StoredTables {
    pub(crate) replica: Arc<Replica>,
    pub(crate) catalog: Arc<StoredCatalog>,
    pub(super) config: Arc<StoredConfig>,
    pub(super) peerings: Arc<PeeringTable>,
    pub(crate) imports: Arc<ImportTable>,
}

impl StoredTables {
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
