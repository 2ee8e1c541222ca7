//! What binding found out about each node of a syntax tree. With these notes the tree can be
//! [printed](crate::print) with every name and cast spelt out.

use std::collections::{BTreeSet, HashMap};

use wakeline_catalog::Address;
use wakeline_types::Oid;
use wakeline_value::Type;

use crate::ast;

/// Facts about nodes of the type `Node`, which must not move while they are kept.
pub struct ByNode<Node, Fact>(HashMap<*const Node, Fact>);

impl<Node, Fact> Default for ByNode<Node, Fact> {
    fn default() -> Self {
        ByNode(HashMap::new())
    }
}

impl<Node, Fact> ByNode<Node, Fact> {
    pub fn set(&mut self, node: &Node, fact: Fact) {
        self.0.insert(node, fact);
    }

    pub fn get(&self, node: &Node) -> Option<&Fact> {
        self.0.get(&std::ptr::from_ref(node))
    }
}

#[derive(Default)]
pub struct Notes {
    pub types: ByNode<ast::Expr, Type>,
    pub columns: ByNode<ast::Expr, ColumnReference>,
    pub calls: ByNode<ast::Call, ResolvedCall>,
    /// The name of each output of a target. One of `*` also has the column that it stands for.
    pub outputs: ByNode<ast::Target, Vec<(String, Option<ColumnReference>)>>,
    /// A `WITH` query and a system view have no entry.
    pub relations: ByNode<ast::QualifiedName, Oid>,
    /// The columns that a natural join has merged.
    pub merged: ByNode<ast::JoinOn, Vec<String>>,
    pub uses: BTreeSet<Address>,
}

#[derive(Clone)]
pub struct ColumnReference {
    /// The name of the table or its alias, unless the column cannot be qualified.
    pub table: Option<String>,
    pub name: String,
    /// The relation and the position of the column, if it is known here by its own name.
    pub origin: Option<(Oid, usize)>,
}

pub struct ResolvedCall {
    /// The types that the arguments were cast to.
    pub parameters: Vec<Type>,
    pub extension: Option<Oid>,
}
