//! The console's HTTP side: who may ask, and the three things that they can ask for.

use std::convert::Infallible;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::net::UnixDatagram;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use http_body_util::BodyExt;
use hyper::header::{self, HeaderValue};
use hyper::server::conn::http1;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::{Map, Value, json};

use super::{Panel, panels};
use crate::digest::Digest;
use crate::gateway::Body;
use crate::gateway::reply::{read_whole, whole};
use crate::machine::reserved;
use crate::state::{State, files};
use crate::supervisor::recovery;
use crate::sync::lock;
use crate::text;

const LOOK_EVERY: Duration = Duration::from_millis(200);
const LONGEST_WAIT: Duration = Duration::from_secs(20);
const LARGEST_REQUEST: usize = 64 << 10;
const JSON: &str = "application/json";

pub struct Console {
    listener: TcpListener,
    _reserved: UnixDatagram,
    site: Site,
}

struct Site {
    state: State,
    port: u16,
    /// Never a cookie: a browser would send that to every port, those that sandboxes publish too.
    token: String,
    panels: Vec<(&'static str, Mutex<Box<dyn Panel>>)>,
    page: String,
    content_policy: HeaderValue,
}

impl Console {
    /// Port 0 is any free one.
    pub fn open(state: State, port: u16) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port));
        let listener = listener
            .with_context(|| format!("cannot listen on 127.0.0.1:{port}; try another --port"))?;
        let (port, nonce) = (
            listener.local_addr()?.port(),
            hex::encode(files::random::<16>()?),
        );
        let _reserved =
            reserved::reserve(port).context("cannot keep sandboxes away from its port")?;
        let scripts: String = panels()
            .iter()
            .map(|panel| format!("{{\n{}}}\n", panel.script()))
            .collect();
        let page = include_str!("page/index.html")
            .replace("NONCE", &nonce)
            .replace("/* STYLE */", include_str!("page/style.css"))
            .replace(
                "/* SCRIPT */",
                &format!("{}{scripts}follow();", include_str!("page/core.js")),
            );
        let content_policy = format!(
            "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; img-src data:; connect-src 'self'; \
             frame-ancestors 'none'; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
        );
        let panels = panels()
            .into_iter()
            .map(|panel| (panel.name(), panel.into()))
            .collect();
        let token = hex::encode(files::random::<24>()?);
        Ok(Self {
            listener,
            _reserved,
            site: Site {
                state,
                port,
                token,
                panels,
                page,
                content_policy: content_policy.parse()?,
            },
        })
    }

    pub fn url(&self) -> String {
        format!(
            "http://127.0.0.1:{}/?token={}",
            self.site.port, self.site.token
        )
    }

    /// Serves until the process ends.
    pub fn serve(self) -> Result<()> {
        self.listener.set_nonblocking(true)?;
        let site = Arc::new(self.site);
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?
            .block_on(async {
                let listener = tokio::net::TcpListener::from_std(self.listener)?;
                loop {
                    let Ok((client, _)) = listener.accept().await else {
                        tokio::time::sleep(LOOK_EVERY).await;
                        continue;
                    };
                    let site = site.clone();
                    let service = hyper::service::service_fn(
                        move |request: Request<hyper::body::Incoming>| {
                            let responding = site.clone().respond(
                                request.map(|body| body.map_err(Into::into).boxed_unsync()),
                            );
                            async { Ok::<_, Infallible>(responding.await) }
                        },
                    );
                    tokio::spawn(
                        http1::Builder::new()
                            .timer(TokioTimer::new())
                            .serve_connection(TokioIo::new(client), service),
                    );
                }
            })
    }
}

fn parameter<'a>(request: &'a Request<Body>, name: &str) -> Option<&'a str> {
    request
        .uri()
        .query()?
        .split('&')
        .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
}

impl Site {
    async fn respond(self: Arc<Self>, request: Request<Body>) -> Response<Body> {
        let problem = |status, why: &str| (status, JSON, json!({ "error": why }).to_string());
        let (status, kind, body) = match (
            self.objection(&request),
            request.method(),
            request.uri().path(),
        ) {
            (Some(why), ..) => problem(StatusCode::FORBIDDEN, why),
            (_, &Method::GET, "/") => (
                StatusCode::OK,
                "text/html; charset=utf-8",
                self.page.clone(),
            ),
            (_, &Method::GET, "/view") | (_, &Method::POST, "/act") => {
                match self.clone().call(request).await {
                    Ok(answer) => (StatusCode::OK, JSON, answer.to_string()),
                    Err(error) => problem(StatusCode::BAD_REQUEST, &format!("{error:#}")),
                }
            }
            _ => problem(StatusCode::NOT_FOUND, "there is no such page"),
        };
        let mut response = Response::new(whole(body));
        *response.status_mut() = status;
        response.headers_mut().extend([
            (header::CONTENT_TYPE, HeaderValue::from_static(kind)),
            (header::CONTENT_SECURITY_POLICY, self.content_policy.clone()),
            (header::CACHE_CONTROL, HeaderValue::from_static("no-store")),
            (
                header::REFERRER_POLICY,
                HeaderValue::from_static("same-origin"),
            ),
            (
                header::X_CONTENT_TYPE_OPTIONS,
                HeaderValue::from_static("nosniff"),
            ),
        ]);
        response
    }

    fn objection(&self, request: &Request<Body>) -> Option<&'static str> {
        let sent = |name| {
            request
                .headers()
                .get(name)
                .map(|value| value.to_str().unwrap_or_default())
        };
        let own = ["127.0.0.1", "localhost"].map(|name| format!("{name}:{}", self.port));
        // Digests are compared, so that the time it takes tells nothing of the token.
        let has_token =
            parameter(request, "token").map(Digest::of) == Some(Digest::of(&self.token));
        match (
            own.iter().find(|own| sent(header::HOST) == Some(own)),
            sent(header::ORIGIN),
        ) {
            (None, _) => Some("the Host header does not name this console"),
            (Some(host), Some(origin)) if origin != format!("http://{host}") => {
                Some("the request comes from another site")
            }
            (_, None) if request.method() != Method::GET => {
                Some("the request has no Origin header")
            }
            _ => (!has_token).then_some(
                "the token is missing or wrong: open the address that `nemogate console` printed",
            ),
        }
    }

    async fn call(self: Arc<Self>, mut request: Request<Body>) -> Result<Value> {
        if request.method() == Method::GET {
            return self
                .changes(parameter(&request, "seen").unwrap_or_default().into())
                .await;
        }
        let name = parameter(&request, "panel").unwrap_or_default().to_owned();
        let asked =
            serde_json::from_slice(&read_whole(request.body_mut(), LARGEST_REQUEST).await?)?;
        let act = move || {
            let (_, panel) = self
                .panels
                .iter()
                .find(|(own, _)| *own == name)
                .context("there is no such panel")?;
            lock(panel).act(&self.state, asked)
        };
        tokio::task::spawn_blocking(act).await?
    }

    /// Waits until some panel's view is not among those that the page has `seen`.
    async fn changes(self: Arc<Self>, seen: Arc<str>) -> Result<Value> {
        let started = Instant::now();
        loop {
            let (site, seen) = (self.clone(), seen.clone());
            let changed = tokio::task::spawn_blocking(move || site.views_beyond(&seen)).await?;
            if !changed.is_empty() || started.elapsed() > LONGEST_WAIT {
                return Ok(changed.into());
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    fn views_beyond(&self, seen: &str) -> Map<String, Value> {
        // What cannot be cleaned up here is reported by the next command.
        let _ = recovery::finish_crashed_runs(&self.state);
        let view = |(name, panel): &(&str, Mutex<Box<dyn Panel>>)| {
            let mut shown = match lock(panel).view(&self.state) {
                Ok(view) => json!({ "view": view }),
                Err(error) => json!({ "error": format!("{error:#}") }),
            };
            let version = &Digest::of(format!("{name}{shown}")).hex()[..16];
            make_visible(&mut shown);
            shown["version"] = version.into();
            (!seen.contains(version)).then(|| (name.to_string(), shown))
        };
        self.panels.iter().filter_map(view).collect()
    }
}

/// Characters that hide or reorder text do so on a page too.
fn make_visible(value: &mut Value) {
    match value {
        Value::String(shown) => *shown = text::block(shown).into(),
        Value::Array(items) => items.iter_mut().for_each(make_visible),
        Value::Object(fields) => fields.values_mut().for_each(make_visible),
        _ => {}
    }
}
