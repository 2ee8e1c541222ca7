//! The catalogs of objects that Wakeline does not support. They are empty, and exist because
//! clients join against them.

/// The name and the columns of each catalog.
#[rustfmt::skip]
pub const CATALOGS: &[(&str, &str)] = &[
    ("pg_description", "objoid oid, classoid oid, objsubid int4, description text"),
    ("pg_enum", "oid oid, enumtypid oid, enumsortorder float4, enumlabel name"),
    ("pg_extension",
     "oid oid, extname name, extowner oid, extnamespace oid, extrelocatable bool, extversion text"),
    ("pg_inherits", "inhrelid oid, inhparent oid, inhseqno int4, inhdetachpending bool"),
    ("pg_partitioned_table", "partrelid oid, partstrat char, partnatts int2, partdefid oid"),
    ("pg_policy",
     "oid oid, polname name, polrelid oid, polcmd char, polpermissive bool, polroles _oid,
      polqual text, polwithcheck text"),
    ("pg_range", "rngtypid oid, rngsubtype oid, rngmultitypid oid, rngcollation oid"),
    ("pg_statistic_ext",
     "oid oid, stxrelid oid, stxname name, stxnamespace oid, stxowner oid, stxstattarget int2,
      stxkind _char"),
];
