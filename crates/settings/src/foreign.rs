//! PostgreSQL's settings that tune parts which this server lacks. A file may have them.
//!
//! One that could change a result, or that asks for a protection, is not here, and so is an error.

/// A name that ends in `_` stands for all that begin with it.
const NAMES: &str = "
    autovacuum_ backend_flush_after bgwriter_ bonjour bonjour_name check_function_bodies
    checkpoint_completion_target checkpoint_flush_after checkpoint_warning
    client_connection_check_interval commit_delay commit_siblings commit_timestamp_buffers
    compute_query_id constraint_exclusion cpu_ cursor_tuple_fraction data_sync_retry
    deadlock_timeout debug_ default_statistics_target default_table_access_method default_tablespace
    default_text_search_config default_toast_compression default_transaction_deferrable
    dynamic_library_path dynamic_shared_memory_type effective_cache_size effective_io_concurrency
    enable_ escape_string_warning event_source event_triggers extension_control_path
    external_pid_file file_copy_method file_extend_method from_collapse_limit full_page_writes geqo
    geqo_ gin_ gss_accept_delegation hash_mem_multiplier huge_page_size huge_pages
    icu_validation_level ident_file io_ jit jit_ join_collapse_limit krb_ lc_messages lc_monetary
    lc_numeric lc_time lo_compat_privileges local_preload_libraries log_autovacuum_min_duration
    log_checkpoints log_connections log_directory log_disconnections log_duration
    log_error_verbosity log_executor_stats log_file_mode log_filename log_hostname log_line_prefix
    log_lock_ log_min_duration_ log_min_error_statement log_parameter_ log_parser_stats
    log_planner_stats log_recovery_conflict_waits log_replication_commands log_rotation_
    log_startup_progress_interval log_statement log_statement_ log_temp_files log_timezone
    log_transaction_sample_rate log_truncate_on_rotation logging_collector logical_decoding_work_mem
    maintenance_io_concurrency maintenance_work_mem max_active_replication_origins
    max_files_per_process max_locks_per_transaction max_logical_replication_workers
    max_notify_queue_pages max_parallel_ max_pred_locks_ max_stack_depth max_standby_archive_delay
    max_sync_workers_per_subscription max_worker_processes md5_password_warnings
    min_dynamic_shared_memory min_parallel_ min_wal_size multixact_ notify_buffers
    oauth_validator_libraries output_plugin_libraries parallel_ plan_cache_mode random_page_cost
    recovery_init_sync_method recovery_prefetch recursive_worktable_factor reserved_connections
    restart_after_crash seq_page_cost serializable_buffers session_preload_libraries shared_buffers
    shared_memory_type shared_preload_libraries ssl_ca_file ssl_ciphers ssl_crl_dir ssl_crl_file
    ssl_dh_params_file ssl_ecdh_curve ssl_groups ssl_max_protocol_version ssl_passphrase_
    ssl_prefer_server_ciphers ssl_tls13_ciphers stats_fetch_consistency stats_temp_directory
    subtransaction_buffers summarize_wal syslog_ tcp_ temp_buffers temp_file_limit temp_tablespaces
    timezone_abbreviations trace_ track_ transaction_buffers unix_socket_group
    unix_socket_permissions update_process_title vacuum_ wal_buffers wal_compression
    wal_decode_buffer_size wal_init_zero wal_log_hints wal_receiver_create_temp_slot wal_recycle
    wal_skip_threshold wal_summary_keep_time wal_sync_method wal_writer_ xmlbinary xmloption";

/// Settings that are safe to pass over only while they have PostgreSQL's default.
const DEFAULTS: [(&str, &str); 9] = [
    ("allow_alter_system", "on"),
    ("archive_library", ""),
    ("array_nulls", "on"),
    ("backslash_quote", "safe_encoding"),
    ("createrole_self_grant", ""),
    ("exit_on_error", "off"),
    ("quote_all_identifiers", "off"),
    ("session_replication_role", "origin"),
    ("transform_null_equals", "off"),
];

/// PostgreSQL can log to several of these at once.
const LOG_PLACES: [&str; 5] = ["stderr", "csvlog", "jsonlog", "syslog", "eventlog"];

/// Whether a line of a file can be passed over.
pub(crate) fn means_nothing(name: &str, value: &str) -> bool {
    let name = name.to_ascii_lowercase();
    if name == "unix_socket_directories" {
        return !value.is_empty();
    }
    if name == "log_destination" {
        let is_place = |word: &str| LOG_PLACES.contains(&&*word.trim().to_ascii_lowercase());
        let is_ours = crate::text::log_destination(&name, value).is_ok();
        return !is_ours && (value.is_empty() || value.split(',').all(is_place));
    }
    if crate::definitions().iter().any(|ours| ours.name.eq_ignore_ascii_case(&name)) {
        return false;
    }
    let mut known = NAMES.split_whitespace();
    let is_default = |(known, default): &(&str, &str)| name == *known && value == *default;
    let is_listed = known.clone().any(|known| name == known) || DEFAULTS.iter().any(is_default);
    let in_family = known.any(|known| known.ends_with('_') && name.starts_with(known));
    match crate::definition::nearest(&name) {
        // One of ours counts, and a slip in its name must still be caught.
        Some(ours) => is_listed && !ours.eq_ignore_ascii_case(&name),
        None => is_listed || in_family && !name.contains('.'),
    }
}
