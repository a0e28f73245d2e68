"use strict";
// Markdown becomes elements and text nodes directly. HTML in it stays text, and no image is loaded.

const MAX_NESTING = 12;
const FENCE = /^( {0,3})(`{3,}(?!.*`)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})([-*+]|\d{1,9}[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[-:| ]+$/;
// Spans have a greatest length, so that a reply full of unmatched marks still renders quickly.
const SPAN = new RegExp([
  /\\(?<escaped>[!-/:-@[-`{-~])/,
  /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>.{1,999}?)(?<!`)\k<ticks>(?!`)/,
  /!?\[(?<label>[^[\]\n]{0,299})\]\((?<url>https?:\/\/(?:[^\s()]|\([^\s()]{0,99}\)){1,999})\)/,
  /(?<![*\w])\*\*\*(?<both>[^\s*].{0,999}?)(?<!\s)\*\*\*/,
  /(?<!\*)\*\*(?<strong>[^\s*].{0,999}?)(?<!\s)\*\*(?!\*)/,
  /(?<![*\w])(?<mark>[*_])(?<em>[^\s*_].{0,999}?)(?<![\s*_])\k<mark>(?![*\w])/,
  /~~(?<del>\S.{0,999}?)~~/,
].map((part) => part.source).join("|"), "g");

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function span({ escaped, code, label, url, both, strong, em, del }, depth) {
  if (escaped) return escaped;
  if (code) return element("code", "", code);
  if (both) return element("strong", "", inline("em", both, depth + 1));
  if (!url) return inline(strong ? "strong" : em ? "em" : "del", strong || em || del, depth + 1);
  const link = inline("a", label || url, depth + 1);
  return Object.assign(link, { href: url, title: url, target: "_blank", rel: "noopener noreferrer" });
}

function inline(tag, text, depth = 0) {
  const node = element(tag);
  let done = 0;
  for (const found of depth < MAX_NESTING ? text.matchAll(SPAN) : []) {
    node.append(text.slice(done, found.index), span(found.groups, depth));
    done = found.index + found[0].length;
  }
  node.append(text.slice(done));
  return node;
}

const indent = (line) => line.search(/\S|$/);
const dedent = (line, most) => line.slice(Math.min(indent(line), most));
const opensBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((kind) => kind.test(line));

function blocks(parent, lines, depth) {
  let at = 0;
  const takeWhile = (wanted) => {
    const start = at;
    while (at < lines.length && wanted(lines[at])) at++;
    return lines.slice(start, at);
  };
  const opensTable = () => lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "");

  function code([, margin, fence, language]) {
    at++;
    const closing = new RegExp(`^ {0,3}${fence[0]}{${fence.length},}\\s*$`);
    const text = takeWhile((line) => !closing.test(line)).map((line) => dedent(line, margin.length));
    at++;
    const caption = element("figcaption", "", element("span", "", language), element("button", "copy", "Copy"));
    return element("figure", "", caption, element("pre", "", element("code", "", text.join("\n"))));
  }

  function list([, , first]) {
    const numbered = (marker) => marker.length > 1;
    const node = element(numbered(first) ? "ol" : "ul");
    if (numbered(first)) node.start = parseInt(first, 10);
    for (let item; (item = ITEM.exec(lines[at] ?? "")) && numbered(item[2]) === numbered(first);) {
      const opening = lines[at++].slice(item[0].length);
      const rest = takeWhile((line) => !line.trim() || indent(line) > item[1].length + 1);
      node.append(blocks(element("li"), [opening, ...rest.map((line) => dedent(line, item[0].length))], depth + 1));
    }
    return node;
  }

  function table() {
    const node = element("table");
    takeWhile((line) => line.includes("|")).forEach((line, index) => {
      if (index === 1) return;
      const row = node.insertRow();
      for (const cell of line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/)) {
        row.append(inline(index ? "td" : "th", cell.trim().replaceAll("\\|", "|")));
      }
    });
    return node;
  }

  function block(line) {
    let found;
    if ((found = FENCE.exec(line))) return code(found);
    if ((found = HEADING.exec(line))) return at++, inline(`h${Math.min(found[1].length + 2, 6)}`, found[2]);
    if (RULE.test(line)) return at++, element("hr");
    if (depth < MAX_NESTING && QUOTE.test(line)) {
      const quoted = takeWhile((each) => QUOTE.test(each)).map((each) => each.replace(QUOTE, ""));
      return blocks(element("blockquote"), quoted, depth + 1);
    }
    if (depth < MAX_NESTING && (found = ITEM.exec(line))) return list(found);
    if (opensTable()) return table();
    at++;
    return inline("p", [line, ...takeWhile((each) => each.trim() && !opensBlock(each) && !opensTable())].join("\n"));
  }

  while (at < lines.length) {
    if (lines[at].trim()) parent.append(block(lines[at]));
    else at++;
  }
  return parent;
}

// Blocks that have not changed stay in place, so that a selection survives while a reply grows.
function showMarkdown(target, text) {
  const fresh = [...blocks(element("div"), text.split(/\r?\n/), 0).children];
  const shown = [...target.children];
  const firstChange = shown.findIndex((node, index) => !node.isEqualNode(fresh[index] ?? null));
  const kept = firstChange < 0 ? shown.length : firstChange;
  for (const node of shown.slice(kept)) node.remove();
  for (const node of fresh.slice(kept)) target.append(node);
}
